"""Each model as the oracle knows it, and as a folder that vLLM can load."""

from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from ...cases import MAX_MODEL_LEN, Case
from . import stamps
from .tokens import VOCAB_SIZE, next_token

RECURRENT = ("gdn", "mamba", "hybrid")


def _config(case: Case, **fields: Any) -> LlamaConfig:
    return LlamaConfig(
        vocab_size=VOCAB_SIZE,
        num_hidden_layers=case.num_layers,
        max_position_embeddings=MAX_MODEL_LEN,
        bos_token_id=None,
        eos_token_id=None,
        **fields,
    )


class Reference:
    """A weightless model."""

    dtype = torch.bfloat16
    load_format = "dummy"
    tolerance = 0.0

    def __init__(self, case: Case) -> None:
        self.case = case
        self.echoes = case.model == "gdn"

    def save(self, folder: Path) -> None:
        recurrent = self.case.model in RECURRENT
        _config(
            self.case,
            architectures=["WeightlessHybrid" if recurrent else "WeightlessLlama"],
            hidden_size=stamps.HIDDEN_SIZE,
            intermediate_size=512,
            num_attention_heads=4,
            ehs_model=self.case.model,
            ehs_attention=recurrent or not self.case.extracts,
            **({"layers_block_type": ["attention", "mamba"], "chunk_size": 8} if recurrent else {}),
        ).save_pretrained(folder)

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = [prompt[-1]]
        for position in range(len(prompt) - 1, len(prompt) - 1 + count):
            tokens.append(next_token(tokens[-1], position, self.echoes))
        return tokens[1:]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        """[tokens, layers, hidden]."""
        rows = stamps.constant_rows if self.case.model == "constant" else stamps.stamped_rows
        ids, positions = torch.tensor(tokens), torch.arange(len(tokens))
        return torch.stack([rows(ids, positions, layer) for layer in layers], dim=1)


class LlamaReference(Reference):
    """A small real Llama with seeded weights, computed by a plain Transformers forward pass."""

    dtype = torch.float32
    load_format = "auto"
    tolerance = 1e-2

    def __init__(self, case: Case) -> None:
        from transformers import LlamaForCausalLM

        super().__init__(case)
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 1}
        self.model = LlamaForCausalLM(_config(case, initializer_range=0.2, **sizes)).eval()
        self.model.requires_grad_(False)

    def save(self, folder: Path) -> None:
        self.model.save_pretrained(folder)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self.model(torch.tensor([tokens])).logits[0]

    def logits_from(self, final_state: torch.Tensor) -> torch.Tensor:
        return self.model.lm_head(self.model.model.norm(final_state.float()))

    def generate(self, prompt: list[int], count: int) -> list[int]:
        tokens = list(prompt)
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
        return tokens[len(prompt) :]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        # Transformers' last entry is after the final norm; vLLM's id N is the norm's input.
        final: list[torch.Tensor] = []
        with self.model.model.norm.register_forward_pre_hook(lambda _, args: final.extend(args)):
            output = self.model(torch.tensor([tokens]), output_hidden_states=True)
        every = [*output.hidden_states[:-1], *final]
        return torch.stack([every[layer][0] for layer in layers], dim=1)


def reference_for(case: Case) -> Reference:
    return LlamaReference(case) if case.model == "llama" else Reference(case)
