"""The in-process engine's calls for adding, aborting and stepping requests."""

from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams

MOST_LOGPROBS = 20  # vLLM's own default limit.


def sampling_options(count: int, max_tokens: int, stop: str | None) -> dict[str, Any]:
    """The engine and the server share these names. Neither gives several greedy completions."""
    greedy = {"temperature": 0} if count == 1 else {"temperature": 1, "top_k": 1}
    return greedy | {"n": count, "max_tokens": max_tokens, "stop": stop, "ignore_eos": True}


@dataclass(frozen=True)
class Completion:
    index: int
    tokens: list[int]
    """All of them so far."""
    logprobs: list[dict[int, float]]
    stop_reason: object


@dataclass(frozen=True)
class Output:
    name: str
    completions: list[Completion]
    finished: bool
    transfer_params: dict[str, Any] | None
    prompt_logprobs: list[float]


def _completion(given: Any) -> Completion:
    logprobs = [
        {token: entry.logprob for token, entry in likeliest.items()}
        for likeliest in given.logprobs or ()
    ]
    return Completion(given.index, list(given.token_ids), logprobs, given.stop_reason)


def _prompt_logprobs(output: Any) -> list[float]:
    scored = zip(output.prompt_token_ids or (), output.prompt_logprobs or (), strict=False)
    return [entries[token].logprob for token, entries in scored if entries]


class SteppedEngine:
    def __init__(self, engine: Any, with_logprobs: bool) -> None:
        self._engine, self._with_logprobs = engine, with_logprobs

    def add(
        self, name: str, prompt: Any, options: dict[str, Any], transfer: dict[str, Any]
    ) -> None:
        options = options | {"detokenize": bool(options["stop"])}
        if self._with_logprobs:
            options["logprobs"] = MOST_LOGPROBS
        if transfer:
            options["extra_args"] = {"kv_transfer_params": transfer}
        sampling = SamplingParams(**options)
        if hasattr(sampling, "skip_clone"):  # As the server's are, which are also made anew.
            sampling.skip_clone = True
        if sampling.n > 1:  # As LLM.generate asks for them.
            sampling.output_kind = type(sampling.output_kind).FINAL_ONLY
        self._engine.add_request(name, prompt, sampling)

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def is_busy(self) -> bool:
        return self._engine.has_unfinished_requests()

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
