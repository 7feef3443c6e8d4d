"""The test model for a real architecture, such as Qwen3, scaled down with random weights."""

import copy
import dataclasses
import functools
import itertools
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, cast

import torch

from ....cases import Case, Request, Sampling
from ....errors import InputError
from ....final_state import FinalState
from ...errors import CannotBuildError
from ..base import ExtraInputs, Model
from ..sampling import SamplingRules
from ..tokenizer import set_eos_token

_TOLERANCES = {torch.float32: 0.002, torch.float16: 0.02, torch.bfloat16: 0.1}
_FP8_TOLERANCE = 0.2
_INT8_CACHE_ERROR = 0.08
"""What an int8 KV cache adds to the tolerance of the model's dtype."""
_MEASURED_FORMATS = ("fp8", "int8_per_token_head", "turboquant")
"""Prefixes of the quantized formats whose rounding error is known to be within the tolerance."""
# With FP4 activations, the error is about twice as large if attention is quantized as well as MLPs.
_FP4_TOLERANCE, _FP4_ATTENTION_TOLERANCE = 0.15, 0.25
_SAMPLE_TOKENS = [*range(1, 13)]


class Reference(Protocol):
    """Computes an architecture's expected outputs. `name` is `transformers` or `vllm`."""

    name: Any

    def compute(self, tokens: list[int], extra: ExtraInputs) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the hidden states and the logits of `tokens`.

        The states are [tokens, layer ids 0 to N, hidden], and the logits [tokens, vocabulary].
        """

    def final_state(self, tokens: list[int]) -> FinalState: ...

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
        # Each rank quantizes its own part of an activation, and a drafter amplifies the difference.
        is_rounded = spec.quantization and spec.quantization.rounds_activations
        if case.drafts and is_rounded and case.size_of("tensor") > 1:
            self.has_comparable_drafts = False
            self.not_exercised.append(
                "the draft logits on several ranks, with quantized activations"
            )
        self.quantization = spec.quantization and spec.quantization.name
        self.tolerance = _FP8_TOLERANCE if spec.rounds_to_fp8 else _TOLERANCES[self.dtype]
        is_cache_alone = not (spec.quantization or "quantization" in case.engine)
        if is_cache_alone and case.engine.get("kv_cache_dtype") == "int8_per_token_head":
            self.tolerance = _TOLERANCES[self.dtype] + _INT8_CACHE_ERROR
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
        self._extra = ExtraInputs()
        self._views = {self._extra: self}
        self._cached = functools.lru_cache(32)(
            lambda tokens, extra: reference.compute([*tokens], extra)
        )

    def _computed(self, tokens: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
        return self._cached(tuple(tokens), self._extra)

    def with_inputs(self, extra: ExtraInputs) -> "Architecture":
        if extra not in self._views:
            self._views[extra] = view = copy.copy(self)
            view._extra = extra
        return self._views[extra]

    def require_distinct_states(self) -> None:
        """Raise CannotBuildError unless typical bugs would change the states beyond the tolerance.

        The bugs tried on a sample prompt's hidden states are a wrong layer, a missing residual and
        a shift by one token. If a layer barely changed the state, such bugs would pass unnoticed.
        NaN in the states also raises, because even a correct capture would then fail.
        """
        states = self._computed(_SAMPLE_TOKENS)[0]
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
        own, others = (
            self._computed(_SAMPLE_TOKENS)[0],
            other.compute(_SAMPLE_TOKENS, self._extra)[0],
        )
        if ids := self.differs(own, others).any(dim=0).nonzero().flatten().tolist():
            raise CannotBuildError(
                f"even without extraction, vLLM and Transformers disagree on layer id {ids[0]}: "
                "its hidden states differ by more than the tolerance"
            )

    def prompts(self, requests: list[Request], first_serial: int) -> list[list[int]]:
        prompts = super().prompts(requests, first_serial)
        for at, request in enumerate(requests):
            if request.image:
                self._require_room_for_images(request, f"requests[{at}]")
                prompts[at] = self._checkpoint.with_images(prompts[at], request.image_starts)
        return prompts

    def _require_room_for_images(self, request: Request, where: str) -> None:
        """Raise InputError unless each of the request's images is followed by a token of text."""
        size, starts = self._checkpoint.image_length() + 1, request.image_starts
        if any(later - earlier < size for earlier, later in itertools.pairwise(starts)):
            raise InputError(
                f"{where}.image_starts must rise by {size} or more from one image to the next."
            )
        if request.prompt_len < (least := starts[-1] + size):
            raise InputError(f"{where}.prompt_len must be {least} or more, to hold its image.")

    def as_input(self, prompt: list[int], request: Request) -> dict[str, Any]:
        if request.image:
            return self._checkpoint.input_with_images(prompt, request.image_number)
        return super().as_input(prompt, request)

    def embeddings(self, tokens: list[int]) -> torch.Tensor:
        return self._reference.embeddings(tokens).to(self.dtype)

    def save(self, folder: Path) -> None:
        self._checkpoint.save(folder)

    def save_adapter(self, seed: str, folder: Path) -> None:
        self._checkpoint.save_adapter(seed, folder)

    def save_tokenizer(self, folder: Path) -> None:
        self._checkpoint.save_tokenizer(folder)
        if self._eos_token is not None:
            set_eos_token(folder, self._eos_token)

    def engine_defaults(self) -> dict[str, Any]:
        return self._checkpoint.engine_defaults()

    def output_changing_keys(self, engine: dict[str, Any]) -> list[str]:
        """Return the keys in the engine arguments `engine` that make the expected outputs invalid.

        An example is `hf_overrides`. Settings that select a quantized format are left out if the
        tolerance allows for that format.
        """
        return [
            key
            for key in super().output_changing_keys(engine)
            if not str(engine[key]).startswith(_MEASURED_FORMATS)
        ]

    def states(self, tokens: list[int], layers: list[int]) -> torch.Tensor:
        return self._computed(tokens)[0][:, layers]

    def normed(self, final_state: torch.Tensor) -> torch.Tensor | None:
        is_known = self.reference == "transformers"
        return cast(Any, self._reference).normed(final_state) if is_known else None

    @functools.cached_property
    def final_state(self) -> FinalState | None:
        try:
            return self._reference.final_state(_SAMPLE_TOKENS)
        except CannotBuildError as error:
            traceback.print_exception(error)
            return None

    def logits(self, tokens: list[int]) -> torch.Tensor:
        return self._computed(tokens)[1]

    def generate(self, prompt: list[int], count: int, seen: Sequence[int] = ()) -> list[int]:
        return self._generate(prompt, SamplingRules(Sampling(), count), seen)

    def _generate(
        self, prompt: list[int], rules: SamplingRules, seen: Sequence[int] = ()
    ) -> list[int]:
        """Return the tokens that greedy decoding should generate after `prompt`, under `rules`.

        `seen` holds the tokens that vLLM generated. One of them counts as correct if its logit is
        within rounding error of the highest.
        """
        output = [*seen[: rules.max_tokens]]
        for at in range(rules.max_tokens):
            raw = self.logits([*prompt, *output[: rules.max_tokens - 1]])[len(prompt) + at - 1]
            logits, slack = rules.applied_to(raw, prompt, output[:at]), self.logit_slack(raw)
            if at == len(output) or logits.max() - logits[output[at]] > slack:
                output[at:] = [int(logits.argmax())]
            if output[at] == rules.stop_token:
                return output[: at + 1]
        return output

    @functools.cached_property
    def _eos_token(self) -> int | None:
        """The token that the case's request with `eos_token_at` generates at that position."""
        requests = self.case.requests
        for request, prompt in zip(requests, self.prompts(requests, 0), strict=True):
            if request.sampling and (at := request.sampling.eos_token_at) is not None:
                view = self.with_inputs(ExtraInputs.of(request))
                rules = view._rules_of(prompt, request, self.case.max_model_len, None)
                return view._generate(prompt, rules)[at]
        return None

    def _rules_of(
        self, prompt: list[int], request: Request, limit: int, eos_token: int | None
    ) -> SamplingRules:
        """Return the request's sampling rules.

        Its bad word and its stop token are taken from what it would generate without them, so that
        both have an effect.
        """
        settings = request.sampling or Sampling()
        rules = SamplingRules(settings, request.output_length(limit), eos_token=eos_token)
        if span := settings.bad_word:
            banned = self._generate(prompt, rules)[span.start : span.start + span.tokens]
            rules = dataclasses.replace(rules, bad_word=tuple(banned))
        if (at := settings.stop_token_at) is not None:
            rules = dataclasses.replace(rules, stop_token=self._generate(prompt, rules)[at])
        if settings.eos_token_at is not None:
            rules = dataclasses.replace(rules, stop_token=eos_token)
        return rules

    def sampling_rules(self, prompt: list[int], request: Request, limit: int) -> SamplingRules:
        view = self.with_inputs(ExtraInputs.of(request))
        return view._rules_of(prompt, request, limit, self._eos_token)

    def prompt_with_output(
        self, prompt: list[int], request: Request, limit: int, seen: Sequence[int] = ()
    ) -> list[int]:
        view = self.with_inputs(ExtraInputs.of(request))
        return prompt + view._generate(prompt, self.sampling_rules(prompt, request, limit), seen)
