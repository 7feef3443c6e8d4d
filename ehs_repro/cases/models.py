"""The models that a case may name, and what is known about each without building it."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from .tables import MAX_DEPTH

Model = Literal["constant", "stamped", "llama", "gdn", "mamba", "hybrid"]
"""The built-in test models. A case may also name an architecture, or the path of a config."""


class Traits(NamedTuple):
    """A model's layer count, default layer ids and capabilities, for validating a case file."""

    depth: int = 24
    layers: tuple[int, ...] = (2, 5, 10)
    """The default layer ids."""
    extracts: bool = True
    """Whether the model supports hidden-state extraction."""
    drafters: tuple[str, ...] = ()
    """The speculative methods, other than ngram, for which the model has a built-in drafter."""


_MODELS = {
    "constant": Traits(drafters=("eagle",)),
    "stamped": Traits(drafters=("eagle",)),
    "llama": Traits(depth=4, layers=(1, 2, 3)),
    "gdn": Traits(extracts=False),
    "mamba": Traits(extracts=False),
    "hybrid": Traits(),
}
# An architecture's scaled-down depth is only known in the worker, which has Transformers. Until
# then, layer ids are checked against the maximum depth.
_ARCHITECTURE = Traits(depth=MAX_DEPTH, layers=(1, 2, 3))
_HOPPER_ONLY = "DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next|MistralLarge4|MuseSpark"


def is_architecture_name(name: str) -> bool:
    """Return whether the name has the form of a model class name, such as Qwen3ForCausalLM."""
    return bool(re.fullmatch(r"[A-Z][A-Za-z0-9_]{1,100}", name))


def is_own_model(name: str) -> bool:
    """Return whether the name is one of the built-in test models."""
    return name in _MODELS


def _is_model(name: str) -> str:
    if not (name in _MODELS or is_architecture_name(name) or name.startswith("/")):
        raise ValueError(
            f"is {name!r:.200}, but must be one of {', '.join(_MODELS)}, an architecture "
            "such as 'Qwen3ForCausalLM', or the path of a config.json that exists"
        )
    return name


def traits_of(model: str) -> Traits:
    return _MODELS.get(model, _ARCHITECTURE)


ModelName = Annotated[str, AfterValidator(_is_model)]


def needs_an_h100(architecture: str) -> bool:
    """Return whether vLLM has no kernels for this architecture on GPUs older than the H100."""
    return bool(re.match(_HOPPER_ONLY, architecture))
