"""Recognises the one data race in vLLM that is known not to affect any output."""

import traceback

from ...virtual_gpu import Race

_SAMPLING_STATES = "vllm/v1/worker/gpu/sample/states.py"
_DRAFTERS = "vllm/v1/worker/gpu/spec_decode/"


def is_harmless(race: Race) -> bool:
    """Return True if the host is uploading sampling settings that a drafter may still be reading.

    This race is harmless. Runner V2 uploads the whole table at each step, but a running request's
    entry never changes, and the drafts of a request that has left the batch are dropped. Call this
    during the race's second access, because it inspects the current stack.
    """
    if race.first.writes or race.second.stream is not None or _DRAFTERS not in race.first.site[0]:
        return False
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename.endswith(_SAMPLING_STATES) for frame, _ in frames)
