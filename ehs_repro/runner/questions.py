"""Asks the vLLM under test about its arguments and models, without running a case."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from ..errors import NoVerdictError, WillNotStartError
from ..formats.protocol import (
    ARGUMENTS,
    BROKEN,
    SURVEY,
    ParsedArguments,
    ParseJob,
    Survey,
    Surveyed,
    SurveyJob,
)
from .child import EndedError
from .workers import BrokenWorkerError, StoppedError, Workers


def _ask(workers: Workers, whom: str, question: BaseModel, timeout: float) -> str:
    """Send a question to a new worker, and return the line with its answer.

    `whom` names the part of vLLM that is asked, for the error message.
    """
    descriptor, log = tempfile.mkstemp(".log", "question-", workers.directory)
    os.close(descriptor)
    child = workers.start(Path(log))
    try:
        child.send(question)
        if (line := child.next_marked_line(time.monotonic() + timeout)).startswith(BROKEN):
            raise BrokenWorkerError(line, Path(log))
        return line
    except (EndedError, TimeoutError) as error:
        if workers.stopped:
            raise StoppedError from None
        raise NoVerdictError(
            f"{whom} exited or timed out without answering (log: {log})."
        ) from error
    finally:
        child.close()


def parse_serve_arguments(
    workers: Workers,
    arguments: list[str],
    timeout: float,
    config_folders: dict[str, str] | None = None,
) -> ParsedArguments:
    """Parse `vllm serve` arguments with vLLM's own parser. Raise WillNotStartError on refusal.

    With `config_folders`, vLLM also validates them against the configs in those folders.
    """
    job = ParseJob(
        arguments=arguments,
        directory=str(Path.cwd()),
        config_folders=config_folders or {},
        variables=workers.chosen_variables,
    )
    line = _ask(workers, "vLLM's argument parser", job, timeout)
    parsed = ParsedArguments.model_validate_json(line.removeprefix(ARGUMENTS))
    if parsed.error:
        raise WillNotStartError(
            f"vLLM {workers.installation.version} refuses the arguments: {parsed.error}"
        )
    return parsed


def survey(
    workers: Workers,
    models: list[str] | None,
    timeout: float,
    depth: int | None = None,
    also: Iterable[str] = (),
) -> dict[str, Surveyed]:
    """Return, for each model, how many layers its scaled-down test version has.

    For a model that cannot be tested, the entry gives the reason instead. If `models` is None,
    cover every architecture that supports hidden-state extraction, plus the architectures named in
    `also`. `depth` is the minimum number of layers to keep.
    """
    job = SurveyJob(models=models, depth=depth, also=[*also], directory=str(workers.directory))
    return _run_survey(workers, job, timeout).models


def drafters_of(workers: Workers, timeout: float) -> list[str]:
    """Return the names of the drafter architectures that the vLLM under test has."""
    return _run_survey(
        workers, SurveyJob(models=[], directory=str(workers.directory)), timeout
    ).drafters


def _run_survey(workers: Workers, job: SurveyJob, timeout: float) -> Survey:
    line = _ask(workers, "vLLM's model registry", job, timeout)
    return Survey.model_validate_json(line.removeprefix(SURVEY))
