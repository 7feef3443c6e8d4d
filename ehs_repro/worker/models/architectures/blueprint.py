"""From an architecture's name, or a config.json, to the small config that is built."""

import copy
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from . import shrinking
from .families import Family, family_of, merged
from .shrinking import Fields


class CannotBuildError(Exception):
    """There is no reference to hold vLLM to, which says nothing about vLLM."""


class NoConfigError(CannotBuildError):
    """Transformers does not know the architecture, and remote code is never run."""


@dataclass(frozen=True)
class Blueprint:
    name: str
    family: Family
    reference: Any
    """The Transformers class."""
    fields: Fields
    dtype: torch.dtype

    @property
    def text(self) -> Fields:
        return shrinking.text_of(self.fields)

    @property
    def depth(self) -> int:
        return shrinking.layer_count(self.text)


def change(fields: Fields, changes: Fields) -> None:
    changes = copy.deepcopy(changes)
    own = changes.pop("text", {})
    fields.update(merged(fields, changes))
    text = shrinking.text_of(fields)
    text.update(merged(text, own))


def _reference_class(name: str, family: Family) -> Any:
    found = getattr(transformers, family.reference or name, None)
    if not hasattr(found, "config_class"):
        raise NoConfigError(f"Transformers {transformers.__version__} has no class of that name")
    return found


def blueprint_for(model: str, least_depth: int | None, is_lossy: bool = False) -> Blueprint:
    """`model` is a name, or the absolute path of a config.json."""
    given = None
    if Path(model).is_absolute():
        given = transformers.PretrainedConfig.get_config_dict(model)[0]
    name = given["architectures"][0] if given else model
    family = family_of(name)
    reference = _reference_class(name, family)
    if given is None:
        change(given := reference.config_class().to_dict(), family.checkpoint)
    # Through the class, which turns old spellings and periods into a list of layer types.
    fields = json.loads(json.dumps(reference.config_class.from_dict(given).to_dict(), default=str))
    shrinking.shrink(fields, max(least_depth or 0, shrinking.LEAST_DEPTH))
    change(fields, family.shrunk)
    text = shrinking.text_of(fields)
    shrinking.fit_rotary_lists(text)
    routes = shrinking.has_experts(text)
    dtype = getattr(torch, family.dtype or ("float32" if routes and not is_lossy else "float16"))
    if routes and dtype != torch.float32:
        shrinking.choose_every_expert(text)
    return Blueprint(name, family, reference, fields, dtype)
