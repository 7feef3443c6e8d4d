"""Fix: the decoders of EXAONE 4.5 and Cohere Compass capture the states that they promise."""

from vllm.model_executor.models.cohere_compass import CohereCompassTextModel
from vllm.model_executor.models.exaone4 import Exaone4Model
from vllm.model_executor.models.interfaces import EagleModelMixin

from ehs_repro.worker.planting import rewrite

_CALL = "hidden_states, residual = layer("
_EDITS = {
    "residual = None": "residual, every = None, []",
    _CALL: f"every.append(hidden_states.clone()); {_CALL}",
    "return hidden_states": "return (normed, kept) if kept else normed",
}
_KEEP = (
    "every.append(hidden_states); kept = [every[i] for i in sorted(self.aux_hidden_state_layers)]"
)

for decoder, norm, renamed in (
    (Exaone4Model, "hidden_states = self.norm", "normed = self.norm"),
    (CohereCompassTextModel, "hidden_states, _ = self.norm", "normed, _ = self.norm"),
):
    decoder.__bases__ += (EagleModelMixin,)
    rewrite(decoder, "forward", _EDITS | {norm: f"{_KEEP}; {renamed}"})
