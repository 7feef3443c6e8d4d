"""Whether the observers saw the run. A sanitizer that watches nothing finds nothing."""

from collections.abc import Sequence

from ...formats import events as seen
from ...formats.protocol import Job
from ...results import RequestResult
from ..models.base import Model
from .records import Run


def unseen_at_start(events: Sequence[seen.Event]) -> str | None:
    if not seen.last(seen.SchedulerBuilt, events):
        return "the scheduler"
    return None if seen.last(seen.RunnerBuilt, events) else "the model runner"


def unseen_in_run(
    job: Job, model: Model, run: Run, requests: list[RequestResult], events: Sequence[seen.Event]
) -> str | None:
    """The part of a run that got to its end for which there is no event, though there must be."""
    if part := unseen_at_start(events):
        return part
    settled = [record for record in run.requests if record.finished or record.aborted]
    if len(settled) < sum(request.n for request in job.case.requests):
        return "every request"
    finished = [record for record in settled if record.finished]
    runner = seen.last(seen.RunnerBuilt, events)
    if not finished or (runner and runner.runner == "v0"):
        return None
    if any(record.first_step < 0 for record in finished):
        return "the schedule"
    if job.late_stream is not None:  # Then only the results are looked at.
        return None
    if model.drafter and (part := _unseen_of_the_drafter(job, run)):
        return part
    # Where rows are wrong too, vLLM may really have left the write out.
    has_right_rows = not any(request.mismatch_rows for request in requests)
    due = (
        (seen.CacheWritten, job.case.extracts and has_right_rows, "the writes to the cache"),
        (seen.StatesSeen, model.has_cache_groups, "the recurrent states"),
        (seen.RacesChecked, job.case.races, "the accesses that may race"),
    )
    return next(
        (part for kind, is_due, part in due if is_due and not seen.last(kind, events)), None
    )


def _unseen_of_the_drafter(job: Job, run: Run) -> str | None:
    """Near a length limit, vLLM may rightly not draft. A case says by its needs that it has to."""
    case, drafts = job.case, job.case.drafts
    assert drafts
    room = min(case.max_model_len, drafts.max_model_len or case.max_model_len) - drafts.tokens - 2
    is_due = all(len(r.prompt) < room and len(r.output) > 1 for r in run.requests)
    if not (is_due or any(need.startswith("drafts-") for need in case.needs)):
        return None
    if not any(record.rounds for record in run.requests):
        return "the drafts"
    if drafts.method != "ngram" and "invariant" not in run.oracles:
        return "the drafter's logits"
    is_unfed = drafts.is_fed_layers and "parity" not in run.oracles
    return "what the drafter is fed" if is_unfed else None
