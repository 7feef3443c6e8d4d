"""Turns an architecture's name or config.json into a scaled-down config, dtype and class name."""

import contextlib
import copy
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from ....errors import InputError
from ....virtual_gpu import has_kernel_libraries
from ...errors import CannotBuildError, NoConfigError
from . import scaling_down
from .families import Family, family_of, merged
from .quantization import Quantization, quantization_of
from .scaling_down import Fields

_MOST_LAYER_TYPES = 32


@contextlib.contextmanager
def wrap_transformers_errors() -> Iterator[None]:
    """Re-raise an unexpected exception from Transformers as CannotBuildError."""
    try:
        yield
    except (CannotBuildError, InputError, OSError, MemoryError):
        raise
    except Exception as error:
        text = f"Transformers raised {type(error).__name__} on the scaled-down model: {error}"
        raise CannotBuildError(text) from error


@dataclass(frozen=True)
class ModelSpec:
    """The scaled-down config, dtype, quantization and Transformers class of one architecture."""

    name: str
    family: Family
    class_name: str | None
    """The model's class in Transformers, or None if there is none whose checkpoint vLLM loads."""
    fields: Fields
    """The scaled-down config, as a dict."""
    dtype: torch.dtype
    quantization: Quantization | None
    rounds_to_fp8: bool
    """Whether vLLM quantizes the KV cache, or rounds activations to fp8. The reference does not."""

    @property
    def text(self) -> Fields:
        """The language model's part of the config."""
        return scaling_down.text_of(self.fields)

    @property
    def depth(self) -> int:
        return scaling_down.layer_count(self.text)

    @property
    def not_exercised(self) -> list[str]:
        """The parts of the real model that scaling down leaves out."""
        uses_every_expert = scaling_down.has_experts(self.text) and self.dtype != torch.float32
        routing = ["routing that leaves some experts out"] if uses_every_expert else []
        indexer = ["an indexer's choice among keys"] if self.text.get("index_topk") else []
        return [*self.family.not_exercised, *routing, *indexer]


def change(fields: Fields, changes: Fields) -> None:
    """Merge `changes` into the config `fields`, in place.

    The changes under the key `text` go to the language model's config, wherever that is nested.
    """
    changes = copy.deepcopy(changes)
    own = changes.pop("text", {})
    fields.update(merged(fields, changes))
    text = scaling_down.text_of(fields)
    text.update(merged(text, own))


def _class_name(name: str, family: Family) -> str | None:
    name = family.transformers_class or name
    has_class = hasattr(getattr(transformers, name, None), "config_class")
    return name if has_class and not family.own_parameters else None


def _config_class(class_name: str | None, family: Family, given: Fields | None) -> Any:
    """Return the Transformers config class, or None if the config goes to vLLM as a plain dict.

    `class_name` is the model's class in Transformers. If there is none, the config class is looked
    up by `model_type`, which comes from the user's config (`given`) or, without one, from the
    architecture's entry in families.yaml (`family`).
    """
    if class_name:
        return getattr(transformers, class_name).config_class
    model_type = (family.checkpoint if given is None else given).get("model_type")
    if model_type is None:
        raise NoConfigError(
            f"Transformers {transformers.__version__} has no usable class for this architecture, "
            "so pass the model's config.json instead of its name"
        )
    known = transformers.CONFIG_MAPPING
    return known[model_type] if model_type in known and not family.raw_config else None


def _whole_config(config_class: Any, family: Family, given: Fields | None) -> Fields:
    """Return the full-size config as a dict, normalized by `config_class` if there is one.

    The source is the user's config, `given`. If that is None, it is the class's defaults plus the
    overrides that families.yaml has for the architecture (`family`).
    """
    if given is None:
        change(given := config_class().to_dict() if config_class else {}, family.checkpoint)
    # The config class converts legacy field names, and expands a repeating layer pattern into a
    # list of layer types.
    fields = config_class.from_dict(copy.deepcopy(given)).to_dict() if config_class else given
    return json.loads(json.dumps(fields, default=str))


def model_spec_for(
    model: str, least_depth: int | None, is_lossy: bool = False, dtype_name: str | None = None
) -> ModelSpec:
    """Return the spec of the scaled-down model.

    `model` is an architecture's name, or the absolute path of a config.json. `least_depth` is the
    minimum number of layers to keep, if the model has that many. `is_lossy` says that the engine
    will use a quantized KV cache or fp8 quantization. `dtype_name` overrides the default dtype.
    """
    given = None
    if Path(model).is_absolute():
        given = transformers.PretrainedConfig.get_config_dict(model)[0]
    name = given["architectures"][0] if given else model
    family = family_of(name)
    class_name = _class_name(name, family)
    is_lossy |= family.engine.get("kv_cache_dtype") == "fp8"
    fields = _whole_config(_config_class(class_name, family, given), family, given)
    quantization = quantization_of(given) if given and class_name else None
    scaling_down.scale_down(
        fields, max(least_depth or 0, scaling_down.LEAST_DEPTH), bool(quantization)
    )
    change(fields, family.scaled_down)
    text = scaling_down.text_of(fields)
    scaling_down.fit_rotary_lists(text)
    if (depth := scaling_down.layer_count(text)) > max(least_depth or 0, _MOST_LAYER_TYPES):
        raise CannotBuildError(
            f"a scaled-down copy of the model needs {depth} layers to keep one of each layer type, "
            f"but ehs-repro's limit is {_MOST_LAYER_TYPES}"
        )
    is_moe = scaling_down.has_experts(text)
    default_dtype = (
        "bfloat16" if quantization else "float32" if is_moe and not is_lossy else "float16"
    )
    # Many of FlashInfer's kernels take only bfloat16, which is the dtype of most checkpoints.
    default_dtype = "bfloat16" if has_kernel_libraries() else family.dtype or default_dtype
    if given and "float16" in (given.get("dtype"), given.get("torch_dtype")):
        default_dtype = "float16"
    dtype = getattr(torch, dtype_name or default_dtype)
    if is_moe and dtype != torch.float32:
        scaling_down.choose_every_expert(text)
    rounds_to_fp8 = is_lossy or bool(quantization and quantization.rounds_activations)
    return ModelSpec(name, family, class_name, fields, dtype, quantization, rounds_to_fp8)
