"""Builds a case's engine. When vLLM refuses, finds out by trying whose setting it refuses."""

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

_OF_A_SETTING = ("cache-too-small", "pipeline")


def build(job: Job, model: Model) -> tuple[Job, Any]:
    """The job as it was built, which may be a variant, and the engine."""
    try:
        return job, engine.build(job, model)
    except Exception as error:
        raised, is_refusal = remote_errors.first_cause(error)
        if variant := job.case.variant(raised.refusal or ""):
            print(f"Trying the case's variant, because vLLM refused: {error}")
            _forget_the_attempt()
            return build(job.changed(case=variant), model)
        # A refusal with a name is a skip, a failure or the case's aim. A small cache is a setting.
        named = raised.refusal and (raised.refusal not in _OF_A_SETTING or job.case.expect_refusal)
        if named or raised.owner != "vllm" or not is_refusal:
            raise
        for default in engine.default_keys(job.case) if raised.refusal != "pipeline" else ():
            if built := _built_without(job, model, [default]):
                print(f"Left {default} to vLLM, because it refused the harness's: {error}")
                return job, built
        _blame_a_setting(job, model, raised)
        raise


def _blame_a_setting(job: Job, model: Model, raised: Raised) -> None:
    """Raises if it is a setting of the case that vLLM refuses."""
    is_pipeline = raised.refusal == "pipeline"
    keys = ["pipeline_parallel_size"] if is_pipeline else _refused_keys(job, model, raised.text)
    if keys:
        names = ", ".join(f"engine.{key}" for key in keys)
        if raised.refusal == "cache-too-small":
            names += ", as the cache cannot hold a request"
        raise RefusedError(f"vLLM refuses {names}: {raised.text}", keys) from None


def _forget_the_attempt() -> None:
    ranks.end_others()
    event_log.clear()


def _built_without(job: Job, model: Model, keys: Collection[str]) -> Any:
    _forget_the_attempt()
    with contextlib.suppress(Exception):
        return engine.build(job, model, without=keys)
    return None


def _refused_keys(job: Job, model: Model, message: str) -> list[str]:
    """Empty if vLLM refuses even without the case's settings, which is then its own failure."""
    keys, words = list(job.case.engine), message.replace("-", "_")
    mentioned = [key for key in keys if key in words]
    for key in dict.fromkeys(mentioned + keys):
        if _built_without(job, model, [key]):
            return [key]
    return mentioned or keys if keys[1:] and _built_without(job, model, keys) else []
