"""Entry points that check a run's logged events and saved files, and return its `Result`."""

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
    """The result of checking one run of a case's requests, with the lines that --trace prints."""

    result: Result
    trace: list[str]


def judge(
    job: Job, model: Model, events: Sequence[Event], files: Files, earlier: Sequence[list[int]] = ()
) -> Judged:
    """Check one run of a case's requests, using its logged events and saved files.

    `earlier` holds the token sequences that the same engine served before these requests, so that
    rows left over from them can be identified.
    """
    events = _events_to_check(job, events)
    run = follow(job.case, events)
    was_cut_short = any(isinstance(event, (Raised, Stalled)) for event in events)
    requests = Oracle(job.case, model, run, earlier, was_cut_short).judge(files)
    if model.drafter:
        DraftJudge(job.case, model, run).judge()
    ruling = rule_on_run(job, model, run, requests, events)
    return Judged(describe(job, model, ruling, run, requests, events), run.trace)


def judge_start(job: Job, model: Model | None, events: Sequence[Event]) -> Result:
    """Return a result that says whether the engine started correctly, before any request ran."""
    run = follow(job.case, _events_to_check(job, events))
    return describe(job, model, rule_on_start(job.case, model, run, events), run, [], events)


def _events_to_check(job: Job, events: Sequence[Event]) -> Sequence[Event]:
    """Return the events, without the hidden-state cache's shape if the job delays a CUDA stream.

    Such a job, which tests whether a race changes the output, logs no cache writes. Removing the
    shape turns off the cache check, which would otherwise report every slot as unwritten.
    """
    if job.late_stream is None:
        return events
    return [
        event.changed(cache_shape=None) if isinstance(event, RunnerBuilt) else event
        for event in events
    ]
