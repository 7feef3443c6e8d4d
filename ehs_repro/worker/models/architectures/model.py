"""The model object of a real architecture: a checkpoint, and a reference for it."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import torch

from ....cases import Case, Request
from ....errors import InputError
from ...errors import CannotBuildError
from ..base import Model

_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.02, torch.bfloat16: 0.1}
_IN_FP8 = 0.2
_SOME_TOKENS = [*range(1, 13)]


class Reference(Protocol):
    name: Any

    def compute(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """[tokens, ids 0 to N, hidden] and [tokens, vocabulary]."""

    def embeddings(self, tokens: list[int]) -> torch.Tensor: ...


class Architecture(Model):
    is_relative = True
    has_logits = True
    has_real_layers = True

    def __init__(self, case: Case, checkpoint: Any, reference: Reference) -> None:
        super().__init__(case)
        self._checkpoint, self._reference = checkpoint, reference
        blueprint = checkpoint.blueprint
        self.name, self.num_layers, self.dtype = blueprint.name, blueprint.depth, blueprint.dtype
        self.load_format, self.reference = checkpoint.load_format, reference.name
        self.quantization = blueprint.quantization and blueprint.quantization.name
        self.tolerance = _IN_FP8 if blueprint.rounds_to_fp8 else _TOLERANCES[self.dtype]
        # Past it, an indexer in fp8 and one in float32 choose other keys, and both are right.
        if (keys := blueprint.text.get("index_topk")) and case.max_model_len > keys:
            raise CannotBuildError(f"its sparse attention is exact only up to {keys} tokens")
        if any(request.image for request in case.requests) and not blueprint.family.image:
            raise InputError(f"A request has an image, but the harness has none for {self.name}.")
        self._computed = functools.lru_cache(16)(lambda tokens: reference.compute([*tokens]))

    def require_distinct_states(self) -> None:
        """If layers add nothing, or NaN, every capture agrees or none does."""
        states = self._computed(tuple(_SOME_TOKENS))[0]
        if not states.isfinite().all():
            raise CannotBuildError("the shrunk model's states are not finite")
        later, earlier = states[:, 1:], states[:, :-1]
        faults = {
            "a wrong layer": self.differs(earlier, later).any(dim=0),
            "a lost residual": self.differs(later - earlier, later).any(dim=0),
            "a shifted row": self.differs(states.roll(1, dims=0), states).any(dim=1),
        }
        for fault, shows in faults.items():
            if not shows.all():
                raise CannotBuildError(f"{fault} would pass for rounding in the shrunk model")

    def require_agreement_with(self, other: Reference) -> None:
        own, others = self._computed(tuple(_SOME_TOKENS))[0], other.compute(_SOME_TOKENS)[0]
        if ids := self.differs(own, others).any(dim=0).nonzero().flatten().tolist():
            raise CannotBuildError(f"vLLM alone and Transformers disagree on id {ids[0]}")

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        prompts = super().prompts(requests, first_serial)
        for at, request in enumerate(requests):
            if request.image:
                if request.prompt_len < (least := self._checkpoint.image_length() + 2):
                    raise InputError(
                        f"requests[{at}].prompt_len must be {least} or more, to hold its image."
                    )
                prompts[at] = self._checkpoint.with_image(prompts[at])
        return prompts

    def as_input(self, prompt: list[int], request: Request) -> dict[str, Any]:
        if request.image:
            return self._checkpoint.input_with_image(prompt)
        return super().as_input(prompt, request)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._reference.embeddings(tokens).to(self.dtype)

    def save(self, folder: Path) -> None:
        self._checkpoint.save(folder)

    def save_tokenizer(self, folder: Path) -> None:
        self._checkpoint.save_tokenizer(folder)

    def engine_defaults(self) -> dict[str, Any]:
        return self._checkpoint.engine_defaults()

    def changed_by(self, engine: dict[str, Any]) -> list[str]:
        """The tolerance allows for fp8."""
        return [key for key in super().changed_by(engine) if not str(engine[key]).startswith("fp8")]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[0][:, layers]

    def normed(self, final_state: torch.Tensor) -> torch.Tensor | None:
        is_known = self.reference == "transformers"
        return cast(Any, self._reference).normed(final_state) if is_known else None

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
