"""From an architecture's name, or a config.json, to the small config that is built."""

import contextlib
import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ....cases import MAX_DEPTH
from ....errors import InputError
from ...errors import CannotBuildError, NoConfigError
from . import shrinking
from .families import Family, family_of, merged
from .quantization import Quantization, quantization_of
from .shrinking import Fields


@contextlib.contextmanager
def in_transformers() -> Iterator[None]:
    try:
        yield
    except (CannotBuildError, InputError, OSError, MemoryError):
        raise
    except Exception as error:
        text = f"Transformers raised {type(error).__name__} on the shrunk model: {error}"
        raise CannotBuildError(text) from error


@dataclass(frozen=True)
class Blueprint:
    name: str
    family: Family
    class_name: str | None
    """In Transformers, if it has a class whose checkpoint vLLM can load."""
    fields: Fields
    dtype: torch.dtype
    quantization: Quantization | None
    rounds_to_fp8: bool
    """Whether vLLM rounds keys or activations so, which the reference need not do."""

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


def _class_name(name: str, family: Family) -> str | None:
    name = family.transformers_class or name
    has_class = hasattr(getattr(transformers, name, None), "config_class")
    return name if has_class and not family.own_parameters else None


def _config_class(class_name: str | None, family: Family, given: Fields | None) -> Any:
    """None where the fields go to vLLM as they are."""
    if class_name:
        return getattr(transformers, class_name).config_class
    model_type = (family.checkpoint if given is None else given).get("model_type")
    if model_type is None:
        raise NoConfigError(
            f"Transformers {transformers.__version__} has no class of that name that will do, "
            "so its config.json has to be given"
        )
    known = transformers.CONFIG_MAPPING
    return known[model_type] if model_type in known and not family.raw_config else None


def _whole_config(config_class: Any, family: Family, given: Fields | None) -> Fields:
    if given is None:
        change(given := config_class().to_dict() if config_class else {}, family.checkpoint)
    # Through the class, which turns old spellings and periods into a list of layer types.
    fields = config_class.from_dict(copy.deepcopy(given)).to_dict() if config_class else given
    return json.loads(json.dumps(fields, default=str))


def blueprint_for(model: str, least_depth: int | None, is_lossy: bool = False) -> Blueprint:
    """`model` is a name, or the absolute path of a config.json."""
    given = None
    if Path(model).is_absolute():
        given = transformers.PretrainedConfig.get_config_dict(model)[0]
    name = given["architectures"][0] if given else model
    family = family_of(name)
    class_name = _class_name(name, family)
    is_lossy |= family.engine.get("kv_cache_dtype") == "fp8"
    fields = _whole_config(_config_class(class_name, family, given), family, given)
    quantization = quantization_of(given) if given and class_name else None
    shrinking.shrink(fields, max(least_depth or 0, shrinking.LEAST_DEPTH), bool(quantization))
    change(fields, family.shrunk)
    text = shrinking.text_of(fields)
    shrinking.fit_rotary_lists(text)
    if (depth := shrinking.layer_count(text)) > MAX_DEPTH:
        raise CannotBuildError(f"shrunk, it still has {depth} kinds of layer")
    routes = shrinking.has_experts(text)
    usual = "bfloat16" if quantization else "float32" if routes and not is_lossy else "float16"
    dtype = getattr(torch, family.dtype or usual)
    if routes and dtype != torch.float32:
        shrinking.choose_every_expert(text)
    rounds_to_fp8 = is_lossy or bool(quantization and quantization.rounds_activations)
    return Blueprint(name, family, class_name, fields, dtype, quantization, rounds_to_fp8)
