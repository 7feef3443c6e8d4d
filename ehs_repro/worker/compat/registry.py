"""Queries the model registry of the vLLM under test."""

import sys
from typing import Any

from ...errors import UnknownArchitectureError, did_you_mean
from ...virtual_gpu import RenamedError

EXTRACTION_DRAFTER = "ExtractHiddenStatesModel"


def _registry() -> Any:
    from vllm import ModelRegistry

    return ModelRegistry


def inspect_models_in_process() -> None:
    """Make vLLM inspect a model class without starting a subprocess that imports vLLM again.

    vLLM uses the subprocess only so that importing the model's code cannot initialize CUDA.
    """
    from vllm.model_executor.models import registry

    registry._run_in_subprocess = lambda inspect_model: inspect_model()


def has(architecture: str) -> bool:
    """Return True if vLLM's registry has this architecture."""
    return architecture in _registry().models


def model_class(architecture: str, part: str | None = None) -> Any:
    """Return the class that vLLM runs for an architecture.

    With `part`, return the class of that name from the module that defines the model or one of its
    base classes. Raise RenamedError if the class is not found.
    """
    if not has(architecture):
        raise RenamedError(f"{architecture} in vLLM's registry")
    model = _registry().models[architecture].load_model_cls()
    if part is None:
        return model
    for base in model.__mro__:
        if found := getattr(sys.modules[base.__module__], part, None):
            return found
    raise RenamedError(f"{model.__module__}.{part}")


def require_known(model: str) -> None:
    """Raise UnknownArchitectureError for a name that neither vLLM nor Transformers knows.

    A name that only Transformers knows is accepted here, because it is not a typo and a later vLLM
    release may support it. An absolute path is also accepted.
    """
    import transformers

    known = _registry().get_supported_archs()
    if not (model.startswith("/") or model in known or hasattr(transformers, model)):
        hint = did_you_mean(model, known)
        raise UnknownArchitectureError(model, hint)


def extracting() -> dict[str, bool]:
    """Return the architectures that can return hidden states, as {name: generates text}.

    Those are the architectures in vLLM's registry that declare EAGLE-3 support. The value is False
    for drafters, for names that end in "Model", and for other models that generate no text.
    """
    from vllm.model_executor.models import interfaces, interfaces_base, registry

    classes = {name: _registry()._try_load_model_cls(name) for name in _registry().models}
    return {
        name: interfaces_base.is_text_generation_model(model)
        and name not in registry._SPECULATIVE_DECODING_MODELS
        and not name.endswith("Model")
        for name, model in sorted(classes.items())
        if model and interfaces.supports_eagle3(model)
    }


def drafters() -> list[str]:
    """Return the drafter architectures that vLLM registers, except the one for extraction."""
    from vllm.model_executor.models import registry

    return sorted(set(getattr(registry, "_SPECULATIVE_DECODING_MODELS", ())) - {EXTRACTION_DRAFTER})
