"""Says what vLLM's last layer id holds, and whether a trainer can compute logits from it."""

from typing import Literal

from .base_model import ValidatedModel

FinalStateKind = Literal["before-norm", "after-norm", "not-head-input"]


class FinalState(ValidatedModel):
    """How the state with layer id N, in a model of N layers, relates to the model's logits."""

    kind: FinalStateKind
    error: float
    """The relative error of the best logits that the LM head gives from this state."""
    logit_scale: float = 1.0
    """The factor by which the LM head's output must be multiplied."""
    soft_cap: float | None = None
    """The bound c of a final `c * tanh(logits / c)`, if the model has one."""

    @property
    def gives_logits(self) -> bool:
        return self.kind != "not-head-input"

    def describe(self, layer_id: int | str) -> str:
        """Return sentences that say what this layer id holds, and how to get logits from it."""
        if not self.gives_logits:
            return (
                f"Id {layer_id} is not the input of the LM head, with or without the final norm: "
                f"in the scaled-down model, such logits have a relative error of {self.error:.2g}. "
                "Do not compute training targets from it. Train on the token ids, or ask the "
                "server for prompt_logprobs."
            )
        is_before = self.kind == "before-norm"
        steps = ["apply the final norm"] * is_before + ["apply the LM head"]
        steps += [f"multiply by {self.logit_scale:g}"] * (self.logit_scale != 1)
        steps += [f"apply a tanh soft cap of {self.soft_cap:g}"] if self.soft_cap else []
        return (
            f"Id {layer_id} is the last layer's output {'before' if is_before else 'after'} the "
            f"final norm. To get the model's logits from it, {', then '.join(steps)}."
        )
