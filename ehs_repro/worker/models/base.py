"""What the judge and the engine's builder may ask of a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...cases import MAX_MODEL_LEN, Case, Request
from ...results import Reference
from .drafter import Drafter
from .tokenizer import make_tokenizer
from .tokens import VOCAB_SIZE, make_prompts

_CHANGING = (
    "hf_overrides",
    "hf_config_path",
    "quantization",
    "runner",
    "convert",
    "generation_config",
    "override_generation_config",
    "logits_processors",
)


class Stamp(NamedTuple):
    """What a row says that it was computed from."""

    token: int
    position: int = 0
    layer: int = 0
    context: int = 0


class Model(ABC):
    dtype = torch.bfloat16
    load_format = "dummy"
    tolerance = 0.0
    is_relative = False
    """Whether the tolerance is a share of a vector's length, and not a bound on each element."""
    has_logits = False
    reference: Reference | None = None
    quantization: str | None = None
    echoes = False
    """Whether it repeats one token for ever, which is what gives an n-gram drafter drafts."""
    first_token = 0
    """Where its tokens start in its vocabulary."""
    has_cache_groups = False
    runs_on_v0 = False
    has_real_layers = False
    drafter: Drafter | None = None

    def __init__(self, case: Case) -> None:
        self.case = case
        self.name, self.num_layers = case.model, case.num_layers

    @abstractmethod
    def save(self, folder: Path) -> None:
        """As a folder that vLLM can load."""

    @abstractmethod
    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        """`seen` is what vLLM generated. It may only settle a tie."""

    @abstractmethod
    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        """[tokens, layers, hidden]."""

    def allow(self, tolerance: float) -> None:
        """For a connector that loses precision."""
        self.tolerance, self.is_relative = max(self.tolerance, tolerance), True

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        return make_prompts(requests, first_serial, self.echoes)

    @abstractmethod
    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        """[tokens, hidden]."""

    def as_input(self, prompt: list[int], request: Request) -> dict[str, Any]:
        """As vLLM's engine takes it."""
        if request.prompt_embeds:
            return {"prompt_embeds": self.embeddings(prompt)}
        return {"prompt_token_ids": list(prompt)}

    def save_tokenizer(self, folder: Path) -> None:
        make_tokenizer(VOCAB_SIZE, {}).save_pretrained(folder)

    def engine_defaults(self) -> dict[str, Any]:
        return {}

    def continued(
        self, prompt: list[int], count: int, limit: int, seen: Sequence[int] = ()
    ) -> list[int]:
        return prompt + self.generate(prompt, min(count, limit - len(prompt)), seen)

    def distance(self, saved: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """For each vector, in the tolerance's terms."""
        error = saved.float() - expected.float()
        if self.is_relative:
            return error.norm(dim=-1) / expected.float().norm(dim=-1)
        return error.abs().amax(dim=-1)

    def differs(self, saved: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """For each vector. Written so that NaN differs."""
        return ~(self.distance(saved, expected) <= self.tolerance)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        """[tokens, vocabulary], if it `has_logits`."""
        raise NotImplementedError

    def normed(self, final_state: torch.Tensor) -> torch.Tensor | None:
        """Id N after the final norm, where that is known."""
        return None

    def logit_slack(self, logits: torch.Tensor) -> float:
        """How far one of a position's logits may be off: a few times the typical error."""
        return 4 * self.tolerance * float(logits.std())

    def decode(self, vector: torch.Tensor) -> Stamp | None:
        return None

    def stamp_at(self, tokens: list[int], position: int) -> Stamp:
        """What `decode` gives for layer 0 there."""
        return Stamp(tokens[position], position)

    def changed_by(self, engine: dict[str, Any]) -> list[str]:
        """The settings under which vLLM is right to compute something else."""
        lossy = self.tolerance and engine.get("kv_cache_dtype", "auto") != "auto"
        return [key for key in engine if key in _CHANGING or (lossy and key == "kv_cache_dtype")]

    def error_in_logits_from(self, final_state: torch.Tensor, tokens: list[int]) -> float | None:
        """How far the logits that a trainer would compute are from the model's, if it has any."""
        return None

    def llama_config(self, **fields: Any) -> Any:
        from transformers import LlamaConfig

        return LlamaConfig(
            vocab_size=self.first_token + VOCAB_SIZE,
            num_hidden_layers=self.num_layers,
            max_position_embeddings=MAX_MODEL_LEN,
            bos_token_id=None,
            eos_token_id=None,
            **fields,
        )
