"""Llamas with no weights, whose rows are a known function of the tokens and the layer."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import stamps
from .base import Model, Stamp
from .tokens import PADDING_TOKEN, next_token


@functools.lru_cache(maxsize=64)
def _contexts(tokens: tuple[int, ...]) -> torch.Tensor:
    return stamps.contexts(torch.tensor(tokens))


class Stamped(Model):
    architecture = "WeightlessLlama"
    runs_on_v0 = True
    rows = staticmethod(stamps.stamped_rows)

    def settings(self) -> dict[str, Any]:
        """What its layers in vLLM read from the config."""
        return {"ehs_constant": False, "ehs_heads": 1, "ehs_context": self.case.extracts}

    def save(self, folder: Path) -> None:
        self.llama_config(
            architectures=[self.architecture],
            hidden_size=stamps.HIDDEN_SIZE,
            intermediate_size=512,
            num_attention_heads=4,
            ehs_echoes=self.echoes,
            ehs_narrow=self.is_relative,
            # vLLM keeps data ranks in step only for a model with experts.
            num_experts=2 if self.case.size_of("data") > 1 else 0,
            **self.settings(),
        ).save_pretrained(folder)

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        tokens = [prompt[-1]]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            tokens.append(next_token(tokens[-1], position, self.echoes))
        return tokens[1:]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        context, positions = _contexts(tuple(tokens)), torch.arange(len(tokens))
        return self.rows(
            torch.tensor(tokens), positions, context, torch.tensor(layers), self.is_relative
        )

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return stamps.final_rows(torch.tensor(tokens), torch.tensor(tokens))

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return stamps.read_stamp(vector)

    def stamp_at(self, tokens: list[int], position: int) -> Stamp:
        return Stamp(tokens[position], position, 0, int(_contexts(tuple(tokens))[position]))


class Constant(Stamped):
    runs_on_v0 = False
    rows = staticmethod(stamps.constant_rows)

    def settings(self) -> dict[str, Any]:
        """Its published figures are those of a cache with no other layer."""
        heads = int(not self.case.extracts)
        return {"ehs_constant": True, "ehs_heads": heads, "ehs_context": False}

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return Stamp(PADDING_TOKEN) if (vector == stamps.CONSTANT_PADDING).all() else None
