"""Llama-shaped test models with no weights, whose hidden states are computed by a formula."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...cases import Request
from . import stamps
from .base import Model, Stamp
from .tokens import HIGH_IDS_START, PADDING_TOKEN, next_token


@functools.lru_cache(maxsize=64)
def _contexts(tokens: tuple[int, ...]) -> torch.Tensor:
    return stamps.contexts(torch.from_numpy(np.array(tokens, np.int64)))


class Stamped(Model):
    """A test model whose hidden states encode their token, position, layer and a prefix hash."""

    architecture = "WeightlessLlama"
    runs_on_v0 = True
    rows = staticmethod(stamps.stamped_rows)

    def settings(self) -> dict[str, Any]:
        """Return extra config fields, which the model's layers read inside vLLM."""
        return {"ehs_constant": False, "ehs_heads": 1, "ehs_context": self.case.extracts}

    def save(self, folder: Path) -> None:
        self.llama_config(
            architectures=[self.architecture],
            hidden_size=stamps.HIDDEN_SIZE,
            intermediate_size=512,
            ehs_echoes=self.echoes,
            ehs_first_token=self.first_token,
            ehs_narrow=self.is_relative,
            # vLLM synchronizes data-parallel ranks only for a model with experts.
            num_experts=2 if self.case.size_of("data") > 1 else 0,
            **{"num_attention_heads": 4} | self.settings(),
        ).save_pretrained(folder)

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        tokens = [prompt[-1]]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            tokens.append(next_token(tokens[-1], position, self.echoes))
        return tokens[1:]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        context, positions = _contexts(tuple(tokens)), torch.arange(len(tokens))
        # Going through NumPy is much faster than calling torch.tensor on a list.
        ids = torch.from_numpy(np.array(tokens, np.int64))
        return self.rows(ids, positions, context, torch.tensor(layers), self.is_relative)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return stamps.final_rows(torch.tensor(tokens), torch.tensor(tokens))

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return stamps.read_stamp(vector)

    def stamp_at(self, tokens: list[int], position: int) -> Stamp:
        return Stamp(tokens[position], position, 0, int(_contexts(tuple(tokens))[position]))


class HighStamped(Stamped):
    """The `stamped` test model, moved to the last token ids of a large vocabulary (above 65,536).

    Its hidden states encode each token id minus `first_token`.
    """

    runs_on_v0 = False
    first_token = HIGH_IDS_START

    def _shifted(self, tokens: list[int], direction: int) -> list[int]:
        """Add `first_token` to each token if `direction` is 1, or subtract it if -1."""
        return [token + direction * self.first_token for token in tokens]

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        return [self._shifted(prompt, 1) for prompt in super().prompts(requests, first_serial)]

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        return self._shifted(super().generate(self._shifted(prompt, -1), count), 1)

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return super().states(self._shifted(tokens, -1), layers)

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        stamp = super().decode(vector)
        if stamp is None or stamp.token == PADDING_TOKEN:
            return stamp
        return stamp._replace(token=stamp.token + self.first_token)

    def stamp_at(self, tokens: list[int], position: int) -> Stamp:
        return (
            super().stamp_at(self._shifted(tokens, -1), position)._replace(token=tokens[position])
        )


class Constant(Stamped):
    """A model whose hidden states are filled with their layer id, or with -1 in padding rows."""

    runs_on_v0 = False
    rows = staticmethod(stamps.constant_rows)

    def settings(self) -> dict[str, Any]:
        """Return the model's extra config fields, which the model's layers read inside vLLM.

        If the case extracts hidden states, these fields remove the attention layer, so the KV cache
        holds only the hidden-state cache. The published results for this model assume that layout.
        """
        heads = int(not self.case.extracts)
        return {"ehs_constant": True, "ehs_heads": heads, "ehs_context": False}

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return Stamp(PADDING_TOKEN) if (vector == stamps.CONSTANT_PADDING).all() else None
