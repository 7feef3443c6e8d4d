"""Reduces a failing case's requests and engine features for as long as it fails in the same way.

Hypothesis's shrinker is not used, because it needs more attempts and each attempt runs the engine.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..cases import MAX_MODEL_LEN, Case, Request, Sampling, SharedPrefix

Requests = list[Request]

_OPTIONS = (
    "include_output_tokens",
    "stop",
    "own_path",
    "stream",
    "chat",
    "prompt_logprobs",
    "skip_reading_prefix_cache",
    "zero_ids",
)
_FEATURES_OFF = {
    "enforce_eager": True,
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "enable_chunked_prefill": False,
}


def join_workloads(history: list[tuple[Requests, int]]) -> Requests:
    """Join request lists that ran one after another into one list that replays them all.

    `history` pairs each list with the number of engine steps that it took. Arrival steps and
    references to other requests are shifted to match.
    """
    requests: Requests = []
    start = 0
    for workload, steps in history:
        first = len(requests)
        for request in workload:
            references = {
                key: span.changed(request=span.request + first)
                for key in ("shares_prefix", "repeats")
                if (span := getattr(request, key))
            }
            requests.append(_delayed(request, start).changed(**references))
        start += steps
    return requests


def _delayed(request: Request, steps: int) -> Request:
    abort = None if request.abort_step is None else request.abort_step + steps
    return request.changed(arrive_step=request.arrive_step + steps, abort_step=abort)


def _keep_only(requests: Requests, kept: list[int]) -> Requests:
    """Return only the requests at the indices in `kept`, with their references repaired.

    A request can share or repeat tokens of another request. Those references are renumbered, and
    shortened to fit both prompts.
    """
    result: Requests = []
    for index in kept:
        request, shared = requests[index], requests[index].shares_prefix
        while shared and shared.request not in kept:
            # The source request was removed, so follow its own shared prefix to a kept request.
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


def _with_fewer_requests(requests: Requests) -> Iterator[Requests]:
    """Yield shorter request lists, each with a slice removed or two adjacent requests merged."""
    count = len(requests)
    size = count // 2
    while size:
        for start in range(0, count, size):
            yield _keep_only(requests, [i for i in range(count) if not start <= i < start + size])
        size //= 2
    if count <= 8:
        # Two requests may matter only for the blocks that they occupy, so try one longer request.
        for index in range(count - 1):
            length = requests[index].prompt_len + requests[index + 1].prompt_len
            if length > MAX_MODEL_LEN:
                continue
            merged = [*requests]
            merged[index] = requests[index].changed(prompt_len=length)
            yield _keep_only(merged, [i for i in range(count) if i != index + 1])


def _with_earlier_arrivals(requests: Requests) -> Iterator[Requests]:
    """Yield copies of the request list, each with one wait between two arrivals shortened."""
    arrivals = sorted({0, *(request.arrive_step for request in requests)})
    for before, step in itertools.pairwise(arrivals):
        for gain in _smaller_values(step - before, 0):
            shift = gain - (step - before)
            yield [_delayed(r, shift) if r.arrive_step >= step else r for r in requests]


def _smaller_values(value: int, lowest: int) -> list[int]:
    """Return a few values below `value` and no lower than `lowest`, smallest first.

    The steps are large, because each attempt runs the engine and a prompt that is one token shorter
    is no easier to understand.
    """
    return sorted(
        {v for v in (lowest, value // 2, value - 16, min(value - 1, 7)) if lowest <= v < value}
    )


def _with_simpler_request(requests: Requests, index: int) -> Iterator[Requests]:
    """Yield copies of the list in which request `index` has one option removed or a length cut."""
    request = requests[index]
    changes: list[dict[str, Any]] = [
        {"abort_step": None},
        {"shares_prefix": None},
        {"repeats": None},
        {"n": 1},
        {"adapter": None},
        {"cache_salt": None},
        {"priority": 0},
        {"sampling": None},
        {"image": False, "image_number": None, "image_starts": [1]},
        {"prompt_embeds": False, "id_positions": [], "zero_ids": False},
        *({option: False} for option in _OPTIONS),
    ]
    if sampling := request.sampling:
        changes += [
            {"sampling": sampling.changed(**{key: Sampling.model_fields[key].default})}
            for key in sampling.model_dump(exclude_defaults=True)
        ]
    changes += [{"max_tokens": count} for count in _smaller_values(request.max_tokens, 1)]
    changes += [{"prompt_len": length} for length in _smaller_values(request.prompt_len, 1)]
    for change in changes:
        if (simpler := request.changed(**change)) != request:
            replaced = [*requests[:index], simpler, *requests[index + 1 :]]
            yield _keep_only(replaced, list(range(len(requests))))


def minimize_requests(
    requests: Requests, fails: Callable[[Requests], bool], out_of_time: Callable[[], bool]
) -> Requests:
    """Greedily reduce the requests for as long as `fails` stays True, and return the result.

    The loop ends because every candidate is strictly smaller in some respect. It also stops as soon
    as `out_of_time` returns True.
    """
    tried: set[str] = set()

    def improve(candidates: Callable[[Requests], Iterator[Requests]]) -> bool:
        """Adopt the first untried candidate that still fails. Return True if there was one."""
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
        while improve(_with_fewer_requests) or improve(_with_earlier_arrivals):
            pass
        # Simplify one request at a time, so that progress on one request does not retry the changes
        # that were already rejected for the others.
        for index in range(len(requests)):
            while improve(functools.partial(_with_simpler_request, index=index)):
                pass
        if not improve(_with_fewer_requests):
            return requests


def with_settings(case: Case, settings: dict[str, Any]) -> Case:
    """Return the case with these engine settings, adjusted so that vLLM accepts them.

    If `settings` has the key `enable_chunked_prefill`, whatever its value, `max_num_batched_tokens`
    is reset to fit a whole prompt. If it has the key `enforce_eager`, `compilation_config` is
    dropped.
    """
    engine = case.engine | settings
    if "enable_chunked_prefill" in settings:
        engine["max_num_batched_tokens"] = min(max(2 * case.max_model_len, 128), MAX_MODEL_LEN)
    if "enforce_eager" in settings:
        engine.pop("compilation_config", None)
    return case.changed(engine=engine)


def minimize_engine(case: Case, fails: Callable[[Case], bool]) -> Case:
    """Return the case with every engine feature turned off that the failure does not need.

    `fails` runs a case and says whether it still fails. The features, tried one at a time, are CUDA
    graphs, async scheduling, prefix caching and chunked prefill.
    """
    for feature, off in _FEATURES_OFF.items():
        if case.engine.get(feature) != off and fails(
            simpler := with_settings(case, {feature: off})
        ):
            case = simpler
    return case
