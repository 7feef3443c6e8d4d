"""A small real Llama with seeded random weights. Transformers computes its expected outputs."""

from collections.abc import Sequence
from pathlib import Path

import torch

from ...cases import Case
from ...reference import states_and_logits
from .base import Model


class Llama(Model):
    """The `llama` test model, which runs vLLM's own Llama code in float32."""

    dtype = torch.float32
    load_format = "auto"
    tolerance = 1e-2
    has_real_layers = True

    def __init__(self, case: Case) -> None:
        from transformers import LlamaForCausalLM

        super().__init__(case)
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
        self._model = LlamaForCausalLM(self.llama_config(initializer_range=0.2, **sizes)).eval()
        self._model.requires_grad_(False)

    def save(self, folder: Path) -> None:
        self._model.save_pretrained(folder)

    def _logits(self, tokens: list[int]) -> torch.Tensor:
        return self._model(torch.tensor([tokens])).logits[0]

    def error_in_logits_from(self, final_state: torch.Tensor, tokens: list[int]) -> float:
        logits = self._model.lm_head(self._model.model.norm(final_state.float()))
        return float(self.distance(logits, self._logits(tokens)).max())

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self._logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return states_and_logits(self._model, tokens)[0][:, layers]

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._model.model.embed_tokens(torch.tensor(tokens))
