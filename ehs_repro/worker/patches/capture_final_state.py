"""Fix: DeepSeek V3.2 and GLM-5 capture id N, after their last layer."""

from ehs_repro.worker.planting import rewrite_sparse_decoder

_AFTER_THE_LAYERS = "if not get_pp_group().is_last_rank:"

rewrite_sparse_decoder(
    _AFTER_THE_LAYERS,
    "if self.end_layer in self.aux_hidden_state_layers: aux_hidden_states.append({stream})\n"
    f"    {_AFTER_THE_LAYERS}",
)
