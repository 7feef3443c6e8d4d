"""Makes a failing workload smaller, for as long as it still fails in the same way.

Hypothesis can do this too, but in more tries, and each try is a run of the engine.
`scripts/bench shrink` compares the two.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..cases import MAX_MODEL_LEN, Case, Request, SharedPrefix

Requests = list[Request]

_OPTIONS = (
    "include_output_tokens",
    "stop",
    "prompt_embeds",
    "own_path",
    "stream",
    "chat",
    "prompt_logprobs",
)
_FEATURES_OFF = {
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
}


def joined(history: list[tuple[Requests, int]]) -> Requests:
    """Workloads, each with the steps that it took, as one that repeats them on a fresh engine."""
    requests: Requests = []
    start = 0
    for workload, steps in history:
        first = len(requests)
        for request in workload:
            borrowed = {
                key: span.changed(request=span.request + first)
                for key in ("shares_prefix", "repeats")
                if (span := getattr(request, key))
            }
            requests.append(_delayed(request, start).changed(**borrowed))
        start += steps
    return requests


def _delayed(request: Request, steps: int) -> Request:
    abort = None if request.abort_step is None else request.abort_step + steps
    return request.changed(arrive_step=request.arrive_step + steps, abort_step=abort)


def _keeping(requests: Requests, kept: list[int]) -> Requests:
    """Borrowed tokens are renumbered, and cut to what both prompts still have."""
    result: Requests = []
    for index in kept:
        request, shared = requests[index], requests[index].shares_prefix
        while shared and shared.request not in kept:  # Follow it to a request that remains.
            onward = requests[shared.request].shares_prefix
            shared = onward and SharedPrefix(
                request=onward.request, tokens=min(shared.tokens, onward.tokens)
            )
        if shared:
            tokens = min(shared.tokens, request.prompt_len, requests[shared.request].prompt_len)
            shared = SharedPrefix(request=kept.index(shared.request), tokens=tokens)
        repeated = None
        if (span := request.repeats) and span.request in kept:
            room = min(request.prompt_len, requests[span.request].prompt_len) - span.start
            fitted = {"request": kept.index(span.request), "tokens": min(span.tokens, room)}
            repeated = span.changed(**fitted) if room > 0 else None
        result.append(request.changed(shares_prefix=shared, repeats=repeated))
    return result


def _fewer(requests: Requests) -> Iterator[Requests]:
    count = len(requests)
    size = count // 2
    while size:
        for start in range(0, count, size):
            yield _keeping(requests, [i for i in range(count) if not start <= i < start + size])
        size //= 2
    if count <= 8:  # Two requests may matter only for the blocks that they take between them.
        for index in range(count - 1):
            length = requests[index].prompt_len + requests[index + 1].prompt_len
            if length > MAX_MODEL_LEN:
                continue
            merged = [*requests]
            merged[index] = requests[index].changed(prompt_len=length)
            yield _keeping(merged, [i for i in range(count) if i != index + 1])


def _sooner(requests: Requests) -> Iterator[Requests]:
    arrivals = sorted({0, *(request.arrive_step for request in requests)})
    for before, step in itertools.pairwise(arrivals):
        for gain in _steps_down(step - before, 0):
            shift = gain - (step - before)
            yield [_delayed(r, shift) if r.arrive_step >= step else r for r in requests]


def _steps_down(value: int, lowest: int) -> list[int]:
    """A few big steps. Each try costs a fork, and a length that is one less explains no more."""
    return sorted(
        {v for v in (lowest, value // 2, value - 16, min(value - 1, 7)) if lowest <= v < value}
    )


def _simpler(requests: Requests, index: int) -> Iterator[Requests]:
    request = requests[index]
    changes: list[dict[str, Any]] = [
        {"abort_step": None},
        {"shares_prefix": None},
        {"repeats": None},
        {"n": 1},
        *({option: False} for option in _OPTIONS),
    ]
    changes += [{"max_tokens": count} for count in _steps_down(request.max_tokens, 1)]
    changes += [{"prompt_len": length} for length in _steps_down(request.prompt_len, 1)]
    for change in changes:
        if (simpler := request.changed(**change)) != request:
            replaced = [*requests[:index], simpler, *requests[index + 1 :]]
            yield _keeping(replaced, list(range(len(requests))))


def shrink_requests(
    requests: Requests, fails: Callable[[Requests], bool], out_of_time: Callable[[], bool]
) -> Requests:
    """Greedy. Every candidate is strictly smaller in some respect, so it ends."""
    tried: set[str] = set()

    def improve(candidates: Callable[[Requests], Iterator[Requests]]) -> bool:
        nonlocal requests
        for candidate in candidates(requests):
            if out_of_time():
                return False
            if (key := repr(candidate)) not in tried:
                tried.add(key)
                if fails(candidate):
                    requests = candidate
                    return True
        return False

    while True:
        while improve(_fewer) or improve(_sooner):
            pass
        # Request by request, so that a gain in one does not retry what failed in the others.
        for index in range(len(requests)):
            while improve(functools.partial(_simpler, index=index)):
                pass
        if not improve(_fewer):
            return requests


def with_settings(case: Case, settings: dict[str, Any]) -> Case:
    """Together with what else has to change for vLLM to accept them."""
    engine = case.engine | settings
    if "enable_chunked_prefill" in settings:
        engine["max_num_batched_tokens"] = min(max(2 * case.max_model_len, 128), MAX_MODEL_LEN)
    if "enforce_eager" in settings:
        engine.pop("compilation_config", None)
    return case.changed(engine=engine)


def shrink_engine(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Turn off, one at a time, each feature that the failure does not need."""
    for feature, off in _FEATURES_OFF.items():
        if case.engine.get(feature) != off and fails(
            simpler := with_settings(case, {feature: off})
        ):
            case = simpler
    return case
