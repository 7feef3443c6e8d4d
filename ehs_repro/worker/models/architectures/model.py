"""The test model for a real architecture, such as Qwen3, scaled down with random weights."""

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
_FP8_TOLERANCE = 0.2
# With FP4 activations, the error is about twice as large if attention is quantized as well as MLPs.
_FP4_TOLERANCE, _FP4_ATTENTION_TOLERANCE = 0.15, 0.25
_SAMPLE_TOKENS = [*range(1, 13)]


class Reference(Protocol):
    """Computes an architecture's expected outputs. `name` is `transformers` or `vllm`."""

    name: Any

    def compute(self, tokens: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the hidden states and the logits of `tokens`.

        The states are [tokens, layer ids 0 to N, hidden], and the logits [tokens, vocabulary].
        """

    def embeddings(self, tokens: list[int]) -> torch.Tensor: ...


class Architecture(Model):
    """A scaled-down real architecture: a checkpoint for vLLM, and its expected outputs."""

    is_relative = True
    has_logits = True
    has_real_layers = True

    def __init__(self, case: Case, checkpoint: Any, reference: Reference) -> None:
        super().__init__(case)
        self._checkpoint, self._reference = checkpoint, reference
        spec = checkpoint.spec
        self.name, self.num_layers, self.dtype = spec.name, spec.depth, spec.dtype
        self.load_format, self.reference = checkpoint.load_format, reference.name
        self.not_exercised = spec.not_exercised
        self.quantization = spec.quantization and spec.quantization.name
        self.tolerance = _FP8_TOLERANCE if spec.rounds_to_fp8 else _TOLERANCES[self.dtype]
        if spec.quantization and spec.quantization.rounds_to_fp4:
            is_everywhere = checkpoint.has_quantized_attention()
            self.tolerance = _FP4_ATTENTION_TOLERANCE if is_everywhere else _FP4_TOLERANCE
        # Beyond `index_topk` tokens, an fp8 indexer and a float32 indexer may select different
        # keys, and both would be correct.
        if (keys := spec.text.get("index_topk")) and case.max_model_len > keys:
            raise CannotBuildError(
                f"the model's sparse attention can be compared only up to {keys} tokens "
                "(its index_topk), so max_model_len must not exceed that"
            )
        if any(request.image for request in case.requests) and not spec.family.image:
            raise InputError(
                f"A request has an image, but ehs-repro does not support images for {self.name}. "
                "Remove `image` from the request, or choose another model."
            )
        self._computed = functools.lru_cache(16)(lambda tokens: reference.compute([*tokens]))

    def require_distinct_states(self) -> None:
        """Raise CannotBuildError unless typical bugs would change the states beyond the tolerance.

        The bugs tried on a sample prompt's hidden states are a wrong layer, a missing residual and
        a shift by one token. If a layer barely changed the state, such bugs would pass unnoticed.
        NaN in the states also raises, because even a correct capture would then fail.
        """
        states = self._computed(tuple(_SAMPLE_TOKENS))[0]
        if not states.isfinite().all():
            raise CannotBuildError("the scaled-down model's hidden states contain NaN or infinity")
        later, earlier = states[:, 1:], states[:, :-1]
        faults = {
            "a wrong layer": self.differs(earlier, later).any(dim=0),
            "a missing residual": self.differs(later - earlier, later).any(dim=0),
            "a shifted row": self.differs(states.roll(1, dims=0), states).any(dim=1),
        }
        for fault, shows in faults.items():
            if not shows.all():
                raise CannotBuildError(
                    "the hidden states of ehs-repro's scaled-down model are so alike that a bug "
                    f"such as {fault} could not be distinguished from rounding error"
                )

    def require_agreement_with(self, other: Reference) -> None:
        """Raise CannotBuildError unless vLLM and Transformers agree on a sample's hidden states.

        `self` computes the states with vLLM's model, without extraction, and `other` with
        Transformers. Every layer's states must match within the model's tolerance.
        """
        own, others = self._computed(tuple(_SAMPLE_TOKENS))[0], other.compute(_SAMPLE_TOKENS)[0]
        if ids := self.differs(own, others).any(dim=0).nonzero().flatten().tolist():
            raise CannotBuildError(
                f"even without extraction, vLLM and Transformers disagree on layer id {ids[0]}: "
                "its hidden states differ by more than the tolerance"
            )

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

    def output_changing_keys(self, engine: dict[str, Any]) -> list[str]:
        """Return the keys in the engine arguments `engine` that make the expected outputs invalid.

        An example is `hf_overrides`. Settings whose value is an fp8 type are left out, because the
        tolerance allows for fp8.
        """
        return [
            key
            for key in super().output_changing_keys(engine)
            if not str(engine[key]).startswith("fp8")
        ]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[0][:, layers]

    def normed(self, final_state: torch.Tensor) -> torch.Tensor | None:
        is_known = self.reference == "transformers"
        return cast(Any, self._reference).normed(final_state) if is_known else None

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self._computed(tuple(tokens))[1]

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        """Return the `count` tokens that greedy decoding should generate after `prompt`.

        `seen` holds the tokens that vLLM generated. One of them counts as correct if its logit is
        within rounding error of the highest.
        """
        tokens = [*prompt, *seen[:count]]
        for at in range(len(prompt), len(prompt) + count):
            logits = self.logits(tokens[: len(prompt) + count - 1])[at - 1]
            if at == len(tokens) or logits.max() - logits[tokens[at]] > self.logit_slack(logits):
                tokens[at:] = [int(logits.argmax())]
        return tokens[len(prompt) :]
