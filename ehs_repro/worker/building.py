"""Builds a case's engine. When vLLM refuses, finds out by trying whose setting it refuses."""

import contextlib
from collections.abc import Collection
from typing import Any

from ..protocol import Job
from . import blame
from .compat import engine
from .models.base import Model


def build(job: Job, model: Model) -> tuple[Job, Any]:
    """The job as it was built, which may be a variant, and the engine."""
    try:
        return job, engine.build(job, model)
    except Exception as error:
        raised = blame.describe(error)
        if variant := job.case.variant(raised.refusal or ""):
            print(f"Trying the case's variant, because vLLM refused: {error}")
            return build(job.model_copy(update={"case": variant}), model)
        # A refusal with a name is a skip, a failure or the case's aim. A small cache is a setting.
        named = raised.refusal and (raised.refusal != "cache-too-small" or job.case.expect_refusal)
        if named or raised.owner != "vllm" or not engine.is_refusal(error):
            raise
        for default in engine.default_keys(job.case):
            if built := _built_without(job, model, [default]):
                print(f"Left {default} to vLLM, because it refused the harness's: {error}")
                return job, built
        if keys := _refused_keys(job, model, raised.text):
            names = ", ".join(f"engine.{key}" for key in keys)
            why = ", as the cache cannot hold a request" * (raised.refusal == "cache-too-small")
            raise blame.RefusedError(f"vLLM refuses {names}{why}: {raised.text}", keys) from None
        raise


def _built_without(job: Job, model: Model, keys: Collection[str]) -> Any:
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
