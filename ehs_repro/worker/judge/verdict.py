"""The judge's entry points, which turn a run's events and saved files into a result."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...formats.events import Event, Raised, RunnerBuilt, Stalled
from ...formats.protocol import Job
from ...results import Result
from ..models.base import Model
from .describing import describe
from .drafts import DraftJudge
from .oracle import Oracle
from .records import Files
from .ruling import rule_on_run, rule_on_start
from .timeline import follow


@dataclass(frozen=True)
class Judged:
    """A workload's result, with the lines that --trace prints."""

    result: Result
    trace: list[str]


def judge(
    job: Job, model: Model, events: Sequence[Event], files: Files, earlier: Sequence[list[int]] = ()
) -> Judged:
    """Judge one workload from its events and saved files.

    `earlier` holds the token sequences that the same engine served before this workload, so that
    rows left over from them can be identified.
    """
    events = _as_watched(job, events)
    run = follow(job.case, events)
    was_cut_short = any(isinstance(event, (Raised, Stalled)) for event in events)
    requests = Oracle(job.case, model, run, earlier).judge(files, was_cut_short)
    if model.drafter:
        DraftJudge(job.case, model, run).judge()
    ruling = rule_on_run(job, model, run, requests, events)
    return Judged(describe(job, model, ruling, run, requests, events), run.trace)


def judge_start(job: Job, model: Model | None, events: Sequence[Event]) -> Result:
    """Return the result of building the engine, before any request has run."""
    run = follow(job.case, _as_watched(job, events))
    return describe(job, model, rule_on_start(job.case, model, run, events), run, [], events)


def _as_watched(job: Job, events: Sequence[Event]) -> Sequence[Event]:
    """Remove the cache shape from the events of a run with a delayed stream.

    Such a run has no cache observer, so the cache sanitizer would report every slot as unwritten.
    """
    if job.late_stream is None:
        return events
    return [
        event.changed(cache_shape=None) if isinstance(event, RunnerBuilt) else event
        for event in events
    ]
