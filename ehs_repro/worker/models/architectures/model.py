"""The model object of a real architecture."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from ....cases import Case
from ....reference import states_and_logits
from ..base import Model
from . import weights
from .blueprint import CannotBuildError, blueprint_for

_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.02, torch.bfloat16: 0.1}


@contextlib.contextmanager
def in_transformers() -> Iterator[None]:
    try:
        yield
    except (CannotBuildError, OSError, MemoryError):
        raise
    except Exception as error:
        text = f"Transformers raised {type(error).__name__} on the shrunk model: {error}"
        raise CannotBuildError(text) from error


class Architecture(Model):
    load_format = "auto"
    is_relative = True
    has_logits = True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        with in_transformers():
            self._blueprint = blueprint = blueprint_for(case.model, case.depth)
            self._model = weights.seeded(blueprint)
        self.num_layers, self.dtype, self.card = (
            blueprint.depth,
            blueprint.dtype,
            blueprint.family.card,
        )
        self.tolerance = _TOLERANCES[self.dtype]
        self._computed = functools.lru_cache(16)(self._compute)
        self._computed((1, 2, 3))  # Before vLLM has the chance to be blamed.

    def _compute(self, tokens: tuple[int, ...]) -> tuple[torch.Tensor, torch.Tensor]:
        with in_transformers():
            return states_and_logits(self._model, list(tokens))

    def engine_defaults(self) -> dict[str, Any]:
        has_towers = self._blueprint.text is not self._blueprint.fields
        return ({"language_model_only": True} if has_towers else {}) | self._blueprint.family.engine

    def save(self, folder: Path) -> None:
        with in_transformers():
            weights.save(self._model, self._blueprint, folder)

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[0][:, layers]

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[1]

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        """A token of `seen` is right if rounding alone could have made it the likeliest."""
        tokens = [*prompt, *seen[:count]]
        for at in range(len(prompt), len(prompt) + count):
            logits = self.logits(tokens[: len(prompt) + count - 1])[at - 1]
            if at == len(tokens) or logits.max() - logits[tokens[at]] > self.logit_slack(logits):
                tokens[at:] = [int(logits.argmax())]
        return tokens[len(prompt) :]
