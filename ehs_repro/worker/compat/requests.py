"""Adds, aborts and steps requests on an in-process vLLM engine."""

import inspect
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vllm import SamplingParams
from vllm.lora.request import LoRARequest

from ...cases import Case
from ..errors import UnsupportedError
from . import resource_counters
from .hooks import Scheduler

MAX_LOGPROBS = 20  # This is vLLM's default limit on logprobs per token.


class LoadedAdapter(NamedTuple):
    """How a request refers to a LoRA adapter. The fields are the first three of `LoRARequest`."""

    name: str
    number: int
    folder: Path

    def as_request(self, **options: bool) -> Any:
        return LoRARequest(self.name, self.number, str(self.folder), **options)


def require_request_features(case: Case) -> None:
    """Raise UnsupportedError if a request has an input that this vLLM does not accept."""
    if any(request.id_positions for request in case.requests):
        from vllm.v1.request import Request

        if "prompt_is_token_ids" not in inspect.signature(Request).parameters:
            text = "this vLLM does not accept a prompt that mixes embeddings with token ids"
            raise UnsupportedError(text, "mixed-prompts")


def sampling_options(count: int, max_tokens: int, stop: str | None) -> dict[str, Any]:
    """Return greedy sampling options for `count` completions, for the engine or the server.

    vLLM rejects temperature 0 with several completions, so those use `top_k=1` instead.
    """
    greedy = {"temperature": 0} if count == 1 else {"temperature": 1, "top_k": 1}
    return greedy | {"n": count, "max_tokens": max_tokens, "stop": stop, "ignore_eos": True}


@dataclass(frozen=True)
class Completion:
    """One completion of a request, as generated so far."""

    index: int
    tokens: list[int]
    """All tokens generated so far, including those of earlier steps."""
    logprobs: list[dict[int, float]]
    finish_reason: str | None
    stop_reason: int | str | None


@dataclass(frozen=True)
class Output:
    """The parts of vLLM's RequestOutput that the harness uses."""

    name: str
    completions: list[Completion]
    finished: bool
    transfer_params: dict[str, Any] | None
    prompt_logprobs: list[float]


def _completion(given: Any) -> Completion:
    logprobs = [
        {token: entry.logprob for token, entry in top_logprobs.items()}
        for top_logprobs in given.logprobs or ()
    ]
    reasons = given.finish_reason, given.stop_reason
    return Completion(given.index, list(given.token_ids), logprobs, *reasons)


def _prompt_logprobs(output: Any) -> list[float]:
    scored = zip(output.prompt_token_ids or (), output.prompt_logprobs or (), strict=False)
    return [entries[token].logprob for token, entries in scored if entries]


class SteppedEngine:
    """A wrapper for vLLM's LLMEngine that the harness advances one step at a time."""

    def __init__(self, engine: Any, with_logprobs: bool) -> None:
        self._engine, self._with_logprobs = engine, with_logprobs

    def load_adapter(self, adapter: LoadedAdapter, replaces: bool) -> None:
        """Load an adapter. `replaces` says that an adapter of that name is already loaded."""
        self._engine.add_lora(adapter.as_request(**{"load_inplace": True} if replaces else {}))

    def add(
        self,
        name: str,
        prompt: Any,
        options: dict[str, Any],
        transfer: dict[str, Any],
        adapter: LoadedAdapter | None = None,
        priority: int = 0,
    ) -> None:
        """Add a request with these sampling options, and `transfer` as its `kv_transfer_params`."""
        options = options | {"detokenize": bool(options["stop"])}
        if grammar := options.get("structured_outputs"):
            from vllm.sampling_params import StructuredOutputsParams

            options["structured_outputs"] = StructuredOutputsParams(**grammar)
        if self._with_logprobs:
            options["logprobs"] = MAX_LOGPROBS
        if transfer:
            options["extra_args"] = {"kv_transfer_params": transfer}
        sampling = SamplingParams(**options)
        # Skip the copy, as the server does, because these parameters are not shared.
        if hasattr(sampling, "skip_clone"):
            sampling.skip_clone = True
        if sampling.n > 1:  # Ask for final outputs only, as LLM.generate does.
            sampling.output_kind = type(sampling.output_kind).FINAL_ONLY
        lora_request = adapter and adapter.as_request()
        try:
            self._engine.add_request(
                name, prompt, sampling, lora_request=lora_request, priority=priority
            )
        except ValueError as error:
            if sampling.logit_bias and "not yet supported" in str(error):
                raise UnsupportedError(str(error), "logit-bias-with-drafts") from None
            raise
        if grammar:
            self._wait_for_grammars()

    def _wait_for_grammars(self) -> None:
        """Wait for vLLM's thread to compile grammars. Otherwise requests start at random steps."""
        for request in self._engine.engine_core.engine_core.scheduler.requests.values():
            while request.use_structured_output and not request.structured_output_request.grammar:
                time.sleep(0.005)

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def is_busy(self) -> bool:
        return self._engine.has_unfinished_requests()

    def free_blocks(self) -> int:
        """Return the number of free KV cache blocks."""
        return Scheduler(self._engine.engine_core.engine_core.scheduler).free_blocks()

    def retained(self, free_before: int, names: Collection[str]) -> dict[str, int]:
        """Return the amount of each resource that the engine still holds for finished requests.

        The resources are the KV cache blocks missing from the `free_before` that were free at the
        start, and the table entries for the requests called `names`.
        """
        held = resource_counters.entries_for_requests(self._engine, names) if names else {}
        blocks = free_before - self.free_blocks()
        return {resource_counters.BLOCKS_IN_USE.name: blocks} if blocks > 0 else held

    def step(self) -> list[Output]:
        return [
            Output(
                output.request_id,
                [*map(_completion, output.outputs)],
                output.finished,
                getattr(output, "kv_transfer_params", None),
                _prompt_logprobs(output),
            )
            for output in self._engine.step()
        ]
