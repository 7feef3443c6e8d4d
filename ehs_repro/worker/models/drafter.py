"""The interface of a speculative-decoding drafter, used to build the engine and check drafts."""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES, mtp_of
from ...formats.events import Drafted


class Drafter:
    """A scaled-down drafter: its checkpoint, and the ways to compute what it should draft.

    `carries_normed` says that each draft starts from the previous draft's state after the final
    norm. `is_fed_normed` says that the drafter takes the target model's final state after the final
    norm.
    """

    def __init__(self, drafts: Drafts, checkpoint: Any, target_model: str) -> None:
        self.drafts, self._checkpoint = drafts, checkpoint
        self.ids: list[int] | None = checkpoint.ids
        """The target model's layer ids that the drafter's config names, if it names any."""
        self.has_weights: bool = checkpoint.has_weights
        """Whether the checkpoint has weights. If not, random ones are generated at load time."""
        recipe = RECIPES.get(mtp_of(target_model) or "") if drafts.method == "mtp" else None
        self.carries_normed = bool(recipe and recipe.carries_normed)
        self.is_fed_normed = not recipe or recipe.is_fed_normed
        self.reference: Any = None
        """A separate vLLM engine that runs this drafter as a reference. The caller sets it."""
        self._cached_steps = functools.lru_cache(256)(
            lambda tokens: self.reference.drafting_step_after([*tokens])
        )

    def save(self, target_folder: Path) -> Path | None:
        """Save the drafter next to the target model's folder, and return the drafter's folder.

        Return None if the drafter needs no folder, as for MTP and ngram.
        """
        return self._checkpoint.save(target_folder)

    def reference_step(self, tokens: list[int]) -> Drafted | None:
        """Return the drafts and logits that a second vLLM engine computes for `tokens` run alone.

        That engine gets all but the last token as its prompt. Return None if it cannot be made to
        generate the last one. Results are cached.
        """
        return self._cached_steps(tuple(tokens))

    def trained_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor | None:
        """Return the logits that the drafter's training code would compute for each of `drafts`.

        `tokens` is the sequence so far, and `states` has the target model's hidden states for all
        but its last token. Return None if ehs-repro has no equivalent of the training code for this
        input.
        """
        return self._checkpoint.trained_logits(states, tokens, drafts)

    def misread_logits(
        self, states: Tensor, tokens: list[int], drafts: list[int]
    ) -> dict[str, Tensor]:
        """Return the logits that the drafter would give if one boolean config option were misread.

        Each entry is the result of `trained_logits` with one option forced to true or to false,
        under a key such as "norm_output = false". If vLLM's logits match an entry, its key shows
        which option vLLM misread.
        """
        return self._checkpoint.misread_logits(states, tokens, drafts)
