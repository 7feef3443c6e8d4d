"""Fix: Inkling2 gives its final state only if id N was asked for."""

from ehs_repro.worker.planting import model_class, rewrite

_IF_ASKED = "*([out] if num_layers in self.aux_hidden_state_layers else [])"

rewrite(
    model_class("Inkling2ForConditionalGeneration", "Inkling2Model"),
    "forward",
    {"[*aux_hidden_states, out]": f"[*aux_hidden_states, {_IF_ASKED}]"},
)
