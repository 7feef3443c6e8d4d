"""Measures how a model's logits follow from the hidden state with its last layer id."""

from collections.abc import Callable

from torch import Tensor

from ....final_state import FinalState, FinalStateKind

AMPLIFICATION = 1000.0
"""The factor on the LM head's input or output that drives a soft cap to its bound."""
_ROUNDING_ERROR = 0.01


def _fit(candidate: Tensor, logits: Tensor) -> tuple[float, float]:
    """Return (relative error, factor) for the factor that best turns `candidate` into `logits`."""
    factor = (candidate * logits).sum() / candidate.square().sum()
    return float((factor * candidate - logits).norm() / logits.norm()), float(factor)


def measure_final_state(
    states: dict[FinalStateKind, Tensor],
    head: Callable[[Tensor], Tensor],
    logits: Tensor,
    amplified: Tensor,
) -> FinalState:
    """Return which of `states` the linear layer `head` turns into `logits`, and with what scaling.

    `states` holds the input that the head would need under each kind, such as the normalized state
    under "before-norm". `amplified` holds the model's logits with AMPLIFICATION applied.
    """
    bound = float(amplified.abs().max())
    cap = bound if bound < AMPLIFICATION / 2 * float(logits.abs().max()) else None
    uncapped = cap * (logits / cap).atanh() if cap else logits
    fits = {kind: _fit(head(state), uncapped) for kind, state in states.items()}
    kind = min(fits, key=fits.__getitem__)
    error, factor = fits[kind]
    if not error <= _ROUNDING_ERROR:
        return FinalState(kind="not-head-input", error=round(error, 3))
    return FinalState(
        kind=kind,
        error=round(error, 3),
        logit_scale=1.0 if abs(factor - 1) <= _ROUNDING_ERROR else float(f"{factor:.3g}"),
        soft_cap=cap and float(f"{cap:.3g}"),
    )
