"""Recognises the one data race in vLLM that is known not to affect any output."""

import traceback

from ...virtual_gpu import Race

_SAMPLING_STATES = "vllm/v1/worker/gpu/sample/states.py"
_DRAFTERS = "vllm/v1/worker/gpu/spec_decode/"


def is_harmless(race: Race) -> bool:
    """Return True if `race` is the one CUDA stream race in vLLM that is known to be harmless.

    In that race, model runner V2 rewrites its table of sampling settings from the host while a
    drafter's kernel may still be reading it. No output changes, because a running request's entry
    is rewritten with the same values, and the drafts of a request that has left the batch are
    dropped. Call this during the race's second access, because it inspects the current stack.
    """
    if race.first.writes or race.second.stream is not None or _DRAFTERS not in race.first.site[0]:
        return False
    frames = traceback.walk_stack(None)
    return any(frame.f_code.co_filename.endswith(_SAMPLING_STATES) for frame, _ in frames)
