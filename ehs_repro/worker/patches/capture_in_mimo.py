"""Fix: MiMo's decoder captures the states that its base class promises."""

from ehs_repro.worker.planting import model_class, rewrite

_KEEP = "self._maybe_add_hidden_state(kept, {}, hidden_states, residual)"
_LAYERS = "islice(self.layers, self.start_layer, self.end_layer)"

rewrite(
    model_class("MiMoForCausalLM", "MiMoModel"),
    "forward",
    {
        f"for layer in {_LAYERS}:": (
            f"kept = []\n    for number, layer in enumerate({_LAYERS}, self.start_layer):"
            f"\n        {_KEEP.format('number')}"
        ),
        "hidden_states = hidden_states + residual": (
            f"{_KEEP.format('self.end_layer')}; hidden_states = hidden_states + residual"
        ),
        "return hidden_states": "return (hidden_states, kept) if kept else hidden_states",
    },
)
