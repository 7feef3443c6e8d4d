"""Fix: the decoders of EXAONE 4.5 and Cohere Compass capture the states that they promise."""

from vllm.model_executor.models.interfaces import EagleModelMixin

from ehs_repro.worker.planting import has_architecture, model_class, rewrite

_CALL = "hidden_states, residual = layer("
_EDITS = {
    "residual = None": "residual, every = None, []",
    _CALL: f"every.append(hidden_states.clone()); {_CALL}",
    "return hidden_states": "return (normed, kept) if kept else normed",
}
_KEEP = (
    "every.append(hidden_states); kept = [every[i] for i in sorted(self.aux_hidden_state_layers)]"
)

for architecture, name, norm in (
    ("Exaone4ForCausalLM", "Exaone4Model", "hidden_states = self.norm"),
    (
        "CohereCompassForConditionalGeneration",
        "CohereCompassTextModel",
        "hidden_states, _ = self.norm",
    ),
):
    if has_architecture(architecture):
        decoder = model_class(architecture, name)
        decoder.__bases__ += (EagleModelMixin,)
        renamed = norm.replace("hidden_states", "normed")
        rewrite(decoder, "forward", _EDITS | {norm: f"{_KEEP}; {renamed}"})
