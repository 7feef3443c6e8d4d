"""The models that a case may name."""

import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from .tables import MAX_DEPTH

Model = Literal["constant", "stamped", "llama", "gdn", "mamba", "hybrid"]
"""The harness's own. A case may also name an architecture, or give the path of a config."""


class Traits(NamedTuple):
    """What a case file can be checked against without the model itself."""

    depth: int = 24
    layers: tuple[int, ...] = (2, 5, 10)
    extracts: bool = True
    drafters: tuple[str, ...] = ()


_MODELS = {
    "constant": Traits(drafters=("eagle",)),
    "stamped": Traits(drafters=("eagle",)),
    "llama": Traits(depth=4, layers=(1, 2, 3)),
    "gdn": Traits(extracts=False),
    "mamba": Traits(extracts=False),
    "hybrid": Traits(),
}
# How deep it is once shrunk, only the target's Transformers can say.
_ARCHITECTURE = Traits(depth=MAX_DEPTH, layers=(1, 2, 3))
_OF_HOPPER = "DeepseekV32|GlmMoeDsa|DeepseekV4|Glm5Next|MistralLarge4|MuseSpark"


def is_architecture_name(name: str) -> bool:
    return bool(re.fullmatch(r"[A-Z][A-Za-z0-9_]{1,100}", name))


def is_own_model(name: str) -> bool:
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
    """Whether vLLM has no kernels for it on an older card."""
    return bool(re.match(_OF_HOPPER, architecture))
