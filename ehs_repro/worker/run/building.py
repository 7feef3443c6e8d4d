"""Builds a case's engine and, if vLLM rejects the arguments, finds the setting responsible.

The setting is found by building the engine again with settings left out.
"""

import contextlib
from collections.abc import Collection
from typing import Any

from ...formats.events import Raised
from ...formats.protocol import Job
from ..compat import engine
from ..errors import RefusedError
from ..models.base import Model
from ..process import event_log, ranks
from . import remote_errors

# vLLM gives these two refusals because of an engine setting, and not an unsupported feature.
_SETTING_REFUSALS = ("cache-too-small", "pipeline")


def build(job: Job, model: Model) -> tuple[Job, Any]:
    """Build the engine, and return (job, engine).

    If vLLM rejects the arguments, try the fallback settings (the `variant`) that the case gives for
    that error, and then try dropping each of the harness's default settings. The returned job
    includes the fallback settings if they were used. Raise RefusedError if one of the case's own
    settings is responsible.
    """
    try:
        return job, engine.build(job, model)
    except Exception as error:
        raised, is_refusal = remote_errors.first_cause(error)
        if variant := job.case.variant(raised.refusal or ""):
            print(f"Trying the case's fallback settings, as vLLM refused the main ones: {error}")
            _discard_failed_build()
            return build(job.changed(case=variant), model)
        # If the message is one of vLLM's known refusals, re-raise it. The judge then reports a
        # skip, a failure or the refusal that the case expects. An unexpected refusal that a setting
        # caused, such as a cache that is too small, is traced to that setting instead.
        is_left_to_judge = raised.refusal and (
            raised.refusal not in _SETTING_REFUSALS or job.case.expect_refusal
        )
        if is_left_to_judge or raised.owner != "vllm" or not is_refusal:
            raise
        for default in engine.default_keys(job.case) if raised.refusal != "pipeline" else ():
            if built := _built_without(job, model, [default]):
                print(f"vLLM refused ehs-repro's value for {default}, so it is left unset: {error}")
                return job, built
        if job.case.serve and raised.refusal != "pipeline":
            _raise_if_speculation_refused(job, model, raised)
        else:
            _raise_if_setting_refused(job, model, raised)
        raise


def _raise_if_speculation_refused(job: Job, model: Model, raised: Raised) -> None:
    """Raise RefusedError if vLLM refuses the --speculative-config in the case's `[serve]` table.

    The server must start with ehs-repro's own in its place. A real architecture is left out,
    because its refusal may come from scaling it down, or be a known bug with a fix.
    """
    line = job.case.serve
    if line and not job.case.has_architecture:
        own = line.changed(left_out=[*line.left_out, "speculative_config"])
        if _built_without(job.changed(case=job.case.changed(serve=own)), model, ()):
            raise RefusedError(f"vLLM refuses --speculative-config: {raised.text}", []) from None


def _raise_if_setting_refused(job: Job, model: Model, raised: Raised) -> None:
    """Raise RefusedError if vLLM's refusal is caused by the case's own engine settings."""
    is_pipeline = raised.refusal == "pipeline"
    keys = ["pipeline_parallel_size"] if is_pipeline else _refused_keys(job, model, raised.text)
    if keys:
        names = ", ".join(f"engine.{key}" for key in keys)
        if raised.refusal == "cache-too-small":
            names += ", because the cache cannot hold a request"
        raise RefusedError(f"vLLM refuses {names}: {raised.text}", keys) from None


def _discard_failed_build() -> None:
    """Kill the processes and drop the events that a failed engine build left behind."""
    ranks.kill_descendants()
    event_log.clear()


def _built_without(job: Job, model: Model, keys: Collection[str]) -> Any:
    """Return an engine built without the settings in `keys`, or None if that fails too."""
    _discard_failed_build()
    with contextlib.suppress(Exception):
        return engine.build(job, model, without=keys)
    return None


def _refused_keys(job: Job, model: Model, message: str) -> list[str]:
    """Return the keys of the case's engine settings that vLLM refuses.

    The engine is rebuilt without each setting in turn, starting with those that vLLM's error
    `message` mentions. The list is empty if the engine fails to build even without all of the
    settings. The failure is then a bug in vLLM.
    """
    keys, words = list(job.case.engine), message.replace("-", "_")
    mentioned = [key for key in keys if key in words]
    for key in dict.fromkeys(mentioned + keys):
        if _built_without(job, model, [key]):
            return [key]
    return mentioned or keys if keys[1:] and _built_without(job, model, keys) else []
