"""Fix: DeepSeek, GLM-5 and Kimi capture a copy of the embedding as id 0."""

import inspect

from ehs_repro.worker.planting import has_architecture, model_class, rewrite

# A release has only some of these lines, and may build several of the models from one decoder.
_SUM = "hidden_states + residual"
_SUM_OR_COPY = "hidden_states + (0 if residual is None else residual)"
_EDITS = {
    f"= {_SUM}": f"= {_SUM_OR_COPY}",
    f".append({_SUM})": f".append({_SUM_OR_COPY})",
    "hidden_states if residual": "hidden_states.clone() if residual",
    ".append(hidden_states)": ".append(hidden_states.clone())",
}

decoders = {
    getattr(model_class(name), "model_cls", None) or model_class(name, decoder)
    for name, decoder in (
        ("DeepseekV3ForCausalLM", "DeepseekV2Model"),
        ("GlmMoeDsaForCausalLM", "DeepseekV2Model"),
        ("KimiLinearForCausalLM", "KimiLinearModel"),
    )
    if has_architecture(name)
}
for decoder in decoders:
    source = inspect.getsource(decoder.forward)
    rewrite(decoder, "forward", {old: new for old, new in _EDITS.items() if source.count(old) == 1})
