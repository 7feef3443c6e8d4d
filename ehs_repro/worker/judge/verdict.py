"""Judges a run: follow the events, compare the files, rule, and describe."""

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
    result: Result
    trace: list[str]


def judge(
    job: Job, model: Model, events: Sequence[Event], files: Files, earlier: Sequence[list[int]] = ()
) -> Judged:
    """The result of a workload. `earlier` has the tokens that its engine served before it."""
    events = _as_watched(job, events)
    run = follow(job.case, events)
    was_cut_short = any(isinstance(event, (Raised, Stalled)) for event in events)
    requests = Oracle(job.case, model, run, earlier).judge(files, was_cut_short)
    if model.drafter:
        DraftJudge(job.case, model, run).judge()
    ruling = rule_on_run(job, model, run, requests, events)
    return Judged(describe(job, model, ruling, run, requests, events), run.trace)


def judge_start(job: Job, model: Model | None, events: Sequence[Event]) -> Result:
    """The result of building an engine."""
    run = follow(job.case, _as_watched(job, events))
    return describe(job, model, rule_on_start(job.case, model, run, events), run, [], events)


def _as_watched(job: Job, events: Sequence[Event]) -> Sequence[Event]:
    """With a late stream, nothing has watched the cache, so nothing is asked of it."""
    if job.late_stream is None:
        return events
    return [
        event.changed(cache_shape=None) if isinstance(event, RunnerBuilt) else event
        for event in events
    ]
