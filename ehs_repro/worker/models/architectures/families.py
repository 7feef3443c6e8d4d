"""Loads the rules for scaling down models: sizes.yaml for all, and families.yaml for some."""

import functools
import re
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel

from ....virtual_gpu import has_kernel_libraries


class Sizes(BaseModel, extra="forbid"):
    """The rules in sizes.yaml for scaling down any model config. That file explains each key."""

    at_most: dict[int, list[str]]
    kernel_libraries: dict[int, list[str]]
    quantized: dict[int, list[str]]
    depth: list[str]
    key_heads: list[str]
    experts_chosen: list[str]
    counts_from_the_first: list[str]
    counts_from_the_last: list[str]
    lists_of_layers: dict[str, int]
    dropped: list[str]

    def limits(self, is_quantized: bool = False) -> dict[str, int]:
        """Return the largest value allowed for each config field, by field name.

        Some limits are higher on an H100 or a B200, whose kernels need larger sizes, and with
        `is_quantized`, so that weights hold whole quantization blocks.
        """
        tables = [self.at_most]
        tables += [self.kernel_libraries] if has_kernel_libraries() else []
        tables += [self.quantized] if is_quantized else []
        return {name: size for table in tables for size, names in table.items() for name in names}


class Family(BaseModel, extra="forbid"):
    """The overrides that related architectures need to run scaled down, such as config and dtype.

    They come from families.yaml, which explains each key.
    """

    transformers_class: str | None = None
    own_parameters: bool = False
    raw_config: bool = False
    checkpoint: dict[str, Any] = {}
    scaled_down: dict[str, Any] = {}
    saved: dict[str, Any] = {}
    dtype: Literal["float16", "bfloat16"] | None = None
    engine: dict[str, Any] = {}
    renamed: dict[str, str | None] = {}
    transposed: list[str] = []
    centred: dict[str, float] = {}
    processor: dict[str, dict[str, Any]] | None = None
    token_text: dict[str, str] = {}
    image: list[str] = []
    not_exercised: list[str] = []


def _read(name: str) -> Any:
    return yaml.load(Path(__file__).with_name(name).read_bytes(), yaml.CSafeLoader)


SIZES = Sizes(**_read("sizes.yaml"))
_FAMILIES = _read("families.yaml")


def merged(fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` updated with `changes`, merging nested dicts. Neither input is modified."""
    both = {
        name: merged(fields[name], change)
        for name, change in changes.items()
        if isinstance(change, dict) and isinstance(fields.get(name), dict)
    }
    return fields | changes | both


def family_of(architecture: str) -> Family:
    """Return the config, dtype and engine overrides that `architecture` needs to run scaled down.

    Every matching entry of families.yaml is merged, and later entries win.
    """
    entries = (entry for pattern, entry in _FAMILIES.items() if re.match(pattern, architecture))
    nothing: dict[str, Any] = {}
    fields = functools.reduce(merged, entries, nothing)
    with_libraries = fields.pop("kernel_libraries", {})
    return Family(**merged(fields, with_libraries if has_kernel_libraries() else {}))
