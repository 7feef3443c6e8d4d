"""Checks that the observers (ehs-repro's hooks inside vLLM) logged every part of the run.

An observer that failed to attach sees no faults, so without this check it would cause a false pass.
"""

from collections.abc import Sequence

from ...formats import events as seen
from ...formats.protocol import Job
from ...results import RequestResult
from ..models.base import Model
from .records import Run


def unseen_at_start(events: Sequence[seen.Event]) -> str | None:
    """Name the part of vLLM whose start-up ehs-repro's hooks failed to log, or return None.

    The name is "the scheduler" or "the model runner", for use in an error message.
    """
    if not seen.last(seen.SchedulerBuilt, events):
        return "the scheduler"
    return None if seen.last(seen.RunnerBuilt, events) else "the model runner"


def unseen_in_run(
    job: Job, model: Model, run: Run, requests: list[RequestResult], events: Sequence[seen.Event]
) -> str | None:
    """Name the first part of a finished run for which ehs-repro's hooks logged no events.

    The name is a phrase for an error message, such as "the scheduler's output". Return None if
    every part was logged.
    """
    if part := unseen_at_start(events):
        return part
    settled = [record for record in run.requests if record.finished or record.aborted]
    if len(settled) < sum(request.n for request in job.case.requests):
        return "the end of every request"
    finished = [record for record in settled if record.finished]
    runner = seen.last(seen.RunnerBuilt, events)
    if not finished or (runner and runner.runner == "v0"):
        return None
    if any(record.first_step < 0 for record in finished):
        return "the scheduler's output"
    if job.late_stream is not None:  # A run that delays a CUDA stream checks only the outputs.
        return None
    if model.drafter and (part := _unseen_in_drafting(job, model, run)):
        return part
    # If saved rows are wrong too, vLLM may really have skipped the write.
    has_right_rows = not any(request.mismatch_rows for request in requests)
    expected_events = (
        (seen.CacheWritten, job.case.extracts and has_right_rows, "the hidden-state cache writes"),
        (seen.StatesSeen, model.has_cache_groups, "the recurrent states"),
        (seen.MetadataBuilt, job.case.invariants, "the attention metadata"),
        (
            seen.RecurrentMetadataBuilt,
            job.case.invariants and model.has_cache_groups,
            "the recurrent layers' metadata",
        ),
        (seen.RacesChecked, job.case.races, "the memory accesses to check for races"),
    )
    return next(
        (
            part
            for kind, is_expected, part in expected_events
            if is_expected and not seen.last(kind, events)
        ),
        None,
    )


def _unseen_in_drafting(job: Job, model: Model, run: Run) -> str | None:
    """Name the drafter data that ehs-repro's hooks failed to log, or return None.

    The name is a phrase for an error message, such as "the drafter's logits". vLLM may legitimately
    not draft if a prompt is near `max_model_len`, or if a request generated at most one token. In a
    run with such a request, nothing counts as missing unless the case's `needs` list has an entry
    that starts with `drafts-`.
    """
    case, drafts = job.case, job.case.drafts
    assert drafts
    room = min(case.max_model_len, drafts.max_model_len or case.max_model_len) - drafts.tokens - 2
    is_expected = all(len(r.prompt) < room and len(r.output) > 1 for r in run.requests)
    if not (is_expected or any(need.startswith("drafts-") for need in case.needs)):
        return None
    if not any(record.drafting_steps for record in run.requests):
        return "the draft tokens"
    has_reference = not drafts.is_lookup and any(r.depends_only_on_tokens for r in case.requests)
    if has_reference and model.has_comparable_drafts and "invariant" not in run.oracles:
        return "the drafter's logits"
    is_unfed = drafts.is_fed_layers and "parity" not in run.oracles
    return "the drafter's input hidden states" if is_unfed else None
