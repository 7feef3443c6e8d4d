"""Llamas with no weights, whose rows are a known function of the tokens and the layer."""

from pathlib import Path
from typing import Any

import torch

from . import stamps
from .base import Model, Stamp
from .tokens import PADDING_TOKEN, next_token


class Stamped(Model):
    architecture = "WeightlessLlama"
    runs_on_v0 = True
    rows = staticmethod(stamps.stamped_rows)

    def settings(self) -> dict[str, Any]:
        """What its layers in vLLM read from the config."""
        return {"ehs_constant": False, "ehs_attention": not self.case.extracts}

    def save(self, folder: Path) -> None:
        self.llama_config(
            architectures=[self.architecture],
            hidden_size=stamps.HIDDEN_SIZE,
            intermediate_size=512,
            num_attention_heads=4,
            ehs_echoes=self.echoes,
            **self.settings(),
        ).save_pretrained(folder)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = [prompt[-1]]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            tokens.append(next_token(tokens[-1], position, self.echoes))
        return tokens[1:]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        ids, positions = torch.tensor(tokens), torch.arange(len(tokens))
        return torch.stack([self.rows(ids, positions, layer) for layer in layers], dim=1)

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return stamps.read_stamps(vector[None])[0]


class Constant(Stamped):
    runs_on_v0 = False
    rows = staticmethod(stamps.constant_rows)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"ehs_constant": True}

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return Stamp(PADDING_TOKEN) if (vector == stamps.CONSTANT_PADDING).all() else None
