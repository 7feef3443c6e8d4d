"""The architectures that the target's vLLM knows."""

from vllm import ModelRegistry

from ...errors import InputError, did_you_mean


def require_known(model: str) -> None:
    """A name that Transformers has may be one that only a later vLLM registers."""
    import transformers

    known = ModelRegistry.get_supported_archs()
    if not (model.startswith("/") or model in known or hasattr(transformers, model)):
        hint = did_you_mean(model, known)
        raise InputError(f"Neither vLLM nor Transformers has an architecture {model!r}.{hint}")


def extracting() -> dict[str, bool]:
    """Those that say they can return hidden states, and whether each generates text itself."""
    from vllm.model_executor.models import interfaces, interfaces_base, registry

    classes = {name: ModelRegistry._try_load_model_cls(name) for name in ModelRegistry.models}
    return {
        name: interfaces_base.is_text_generation_model(model)
        and name not in registry._SPECULATIVE_DECODING_MODELS
        and not name.endswith("Model")
        for name, model in sorted(classes.items())
        if model and interfaces.supports_eagle3(model)
    }
