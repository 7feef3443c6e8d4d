"""What the judge and the engine's builder may ask of a real drafter."""

import functools
from pathlib import Path
from typing import Any

from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES, mtp_of
from ...formats.events import Drafted


class Drafter:
    def __init__(self, drafts: Drafts, checkpoint: Any, target: str) -> None:
        self.drafts, self._checkpoint = drafts, checkpoint
        self.ids: list[int] | None = checkpoint.ids
        """Those that its config names."""
        self.has_weights: bool = checkpoint.has_weights
        recipe = RECIPES.get(mtp_of(target) or "") if drafts.method == "mtp" else None
        self.carries_normed = bool(recipe and recipe.carries_normed)
        self.is_fed_normed = not recipe or recipe.is_fed_normed
        self.alone: Any = None
        self._rounds = functools.lru_cache(256)(lambda tokens: self.alone.round_after([*tokens]))

    def save(self, target_folder: Path) -> Path | None:
        return self._checkpoint.save(target_folder)

    def round_alone(self, tokens: list[int]) -> Drafted | None:
        return self._rounds(tuple(tokens))

    def trained_logits(self, states: Tensor, tokens: list[int], drafts: list[int]) -> Tensor | None:
        return self._checkpoint.trained_logits(states, tokens, drafts)

    def misread_logits(
        self, states: Tensor, tokens: list[int], drafts: list[int]
    ) -> dict[str, Tensor]:
        """What its trainer would compute with one option changed, by the words for the change."""
        return self._checkpoint.misread_logits(states, tokens, drafts)
