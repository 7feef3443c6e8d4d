"""The interface of a real drafter, used to build the engine and to check its drafts."""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES, mtp_of
from ...formats.events import Drafted


class Drafter:
    """A scaled-down drafter: its checkpoint, and the references for what it should draft.

    `carries_normed` and `is_fed_normed` are explained in `cases.drafters.Recipe`.
    """

    def __init__(self, drafts: Drafts, checkpoint: Any, target_model: str) -> None:
        self.drafts, self._checkpoint = drafts, checkpoint
        self.ids: list[int] | None = checkpoint.ids
        """The target model's layer ids that the drafter's config names, if it names any."""
        self.has_weights: bool = checkpoint.has_weights
        """Whether the checkpoint has weights. If not, vLLM's own parameters are seeded."""
        recipe = RECIPES.get(mtp_of(target_model) or "") if drafts.method == "mtp" else None
        self.carries_normed = bool(recipe and recipe.carries_normed)
        self.is_fed_normed = not recipe or recipe.is_fed_normed
        self.reference: Any = None
        """A separate vLLM engine that runs this drafter as a reference. The caller sets it."""
        self._cached_steps = functools.lru_cache(256)(
            lambda tokens: self.reference.drafting_step_after([*tokens])
        )

    def save(self, target_folder: Path) -> Path | None:
        """Save the drafter, and return its folder, or None if it is part of the target model."""
        return self._checkpoint.save(target_folder)

    def reference_step(self, tokens: list[int]) -> Drafted | None:
        """Return the reference engine's drafting step after `tokens`. Results are cached."""
        return self._cached_steps(tuple(tokens))

    def trained_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor | None:
        """Return the draft logits that the drafter's training code would compute.

        Return None if the harness has no equivalent of the training code for this input.
        """
        return self._checkpoint.trained_logits(states, tokens, drafts)

    def misread_logits(
        self, states: Tensor, tokens: list[int], drafts: list[int]
    ) -> dict[str, Tensor]:
        """Return the logits that the training code would compute with one config option changed.

        Each key describes one such change.
        """
        return self._checkpoint.misread_logits(states, tokens, drafts)
