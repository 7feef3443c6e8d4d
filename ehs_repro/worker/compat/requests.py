"""The in-process engine's calls for adding, aborting and stepping requests."""

from dataclasses import dataclass
from typing import Any

from vllm import SamplingParams

from ...cases import Request

_MOST_LOGPROBS = 20  # vLLM's own default limit.


@dataclass(frozen=True)
class Output:
    name: str
    tokens: list[int]
    """All of them so far."""
    finished: bool
    transfer_params: dict[str, Any] | None
    logprobs: list[dict[int, float]]


class SteppedEngine:
    def __init__(self, engine: Any, with_logprobs: bool) -> None:
        self._engine, self._with_logprobs = engine, with_logprobs

    def add(self, name: str, prompt: dict[str, Any], request: Request) -> None:
        options: dict[str, Any] = {"temperature": 0, "detokenize": False, "ignore_eos": True}
        if self._with_logprobs:
            options["logprobs"] = _MOST_LOGPROBS
        if request.include_output_tokens:
            options["extra_args"] = {"kv_transfer_params": {"include_output_tokens": True}}
        sampling = SamplingParams(max_tokens=request.max_tokens, **options)
        self._engine.add_request(name, prompt, sampling)

    def abort(self, name: str) -> None:
        self._engine.abort_request([name])

    def is_busy(self) -> bool:
        return self._engine.has_unfinished_requests()

    def step(self) -> list[Output]:
        return [
            Output(
                output.request_id,
                list(output.outputs[0].token_ids),
                output.finished,
                getattr(output, "kv_transfer_params", None),
                [
                    {token: entry.logprob for token, entry in likeliest.items()}
                    for likeliest in output.outputs[0].logprobs or ()
                ],
            )
            for output in self._engine.step()
        ]
