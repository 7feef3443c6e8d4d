"""Finds the cause of a run's outcome. The policy then makes a verdict of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...cases import Case
from ...formats.events import (
    Deadlocked,
    Event,
    Logged,
    Raised,
    RunnerBuilt,
    SchedulerBuilt,
    Stalled,
    last,
)
from ...formats.protocol import NO_GRAPHS, REFUSED, Job
from ...results import Cause, Condition, Finding, RequestResult
from ..models.base import Model
from .evidence import unseen_at_start, unseen_in_run
from .records import Run

_CACHE_SIZES = ("num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization")
# Ids that the case format accepts are valid ones, and a cache's size is bad input by now.
_REFUSED_FEATURES = ("chunked-prefill", "parallel-eagle3", "runner-feature")


@dataclass(frozen=True)
class Ruling:
    cause: Cause | None
    reason: str = ""
    """Left out for a failure, whose first finding gives it."""
    lacks: list[str] = field(default_factory=list)
    refused_keys: list[str] = field(default_factory=list)
    missing: str | None = None


def rule_on_start(case: Case, model: Model | None, run: Run, events: Sequence[Event]) -> Ruling:
    if raised := _most_telling(events):
        return _after_exception(case, model, run, raised)
    if run.findings:
        return _failure(case, model)
    if part := unseen_at_start(events):
        return _unseen(part)
    return Ruling(None, "The engine was built.")


def rule_on_run(
    job: Job, model: Model, run: Run, requests: list[RequestResult], events: Sequence[Event]
) -> Ruling:
    case = job.case
    if raised := _most_telling(events):
        return _after_exception(case, model, run, raised)
    if too_small := _cache_too_small(case, run, events):
        return too_small
    got_to_the_end = not any(isinstance(event, (Raised, Stalled, Deadlocked)) for event in events)
    if got_to_the_end and (part := unseen_in_run(job, model, run, requests, events)):
        return _unseen(part)
    _report_missing_refusal(case, run, requests)
    if run.findings:
        return _failure(case, model)
    if unmet := ", ".join(_unmet_needs(case, run, events)):
        reason = f"The case needs {unmet}, which did not arise, so a pass would mean nothing."
        return Ruling("no-evidence", reason)
    if not requests or any(request.max_abs_diff != 0 for request in requests):
        return Ruling("no-evidence", "Not every request could be compared.")
    return Ruling(None)


def _most_telling(events: Sequence[Event]) -> Raised | None:
    """The exception to go by, if any does not follow from the harness's own doing."""
    raised = [event for event in events if isinstance(event, Raised)]
    # vLLM's own error may only follow from an earlier one of somebody else's.
    first = min(raised, key=lambda e: (e.owner == "storage", e.owner == "vllm"), default=None)
    # A rank's error may leave the others waiting. After a deadlock, errors are of our ending them.
    trouble = next((event for event in events if isinstance(event, (Logged, Deadlocked))), None)
    if first is None or first.owner == "storage" or isinstance(trouble, Deadlocked):
        return None
    return first


def _after_exception(case: Case, model: Model | None, run: Run, raised: Raised) -> Ruling:
    if raised.owner not in ("vllm", "not-applicable", "storage"):
        return Ruling(raised.owner, raised.reason, [], raised.keys, raised.missing)
    by_design = _refusal_by_design(case, run, raised)
    if by_design is None:
        run.findings.append(_exception(raised, run.step))
    return by_design if by_design and not run.findings else _failure(case, model)


def _refusal_by_design(case: Case, run: Run, raised: Raised) -> Ruling | None:
    if raised.owner == "not-applicable":
        return Ruling("not-applicable", raised.text, [raised.feature] if raised.feature else [])
    if raised.refusal is None:
        return None
    if raised.refusal == case.expect_refusal:
        run.reach("refusal")
        return Ruling(None, f"vLLM refused it, as it should: {raised.text}")
    is_of_the_model = raised.refusal == "architecture" and case.has_architecture
    if raised.refusal in _REFUSED_FEATURES or (is_of_the_model and not run.by_name):
        return Ruling("not-applicable", REFUSED + raised.text, [raised.refusal])
    return None


def _exception(raised: Raised, step: int) -> Finding:
    return Finding(
        kind="exception",
        message=raised.message,
        error=raised.error,
        source=raised.source,
        function=raised.function,
        rank=raised.rank,
        step=step,
    )


def _failure(case: Case, model: Model | None) -> Ruling:
    if model and (keys := model.changed_by(case.engine)):
        reason = f"engine.{keys[0]} changes what the model computes, so it cannot be judged."
        return Ruling("reference", reason)
    return Ruling("vllm")


def _unseen(part: str) -> Ruling:
    reason = f"A fault in the harness: it did not see {part}, so a verdict would mean nothing."
    return Ruling("no-evidence", reason)


def _cache_too_small(case: Case, run: Run, events: Sequence[Event]) -> Ruling | None:
    """Some releases accept a cache that a request can never fit, and then wait."""
    scheduler = last(SchedulerBuilt, events)
    keys = [key for key in _CACHE_SIZES if key in case.engine]
    if not (scheduler and keys and last(Stalled, events)):
        return None
    usable = scheduler.num_blocks - 1  # One is reserved.
    for record in run.requests:
        drafts = scheduler.draft_tokens if record.output else 0
        tokens = len(record.prompt) + len(record.output) + scheduler.lookahead + drafts
        tokens = min(tokens, scheduler.max_model_len)
        needed = sum(1 if g.is_recurrent else -(-tokens // g.block_size) for g in scheduler.groups)
        if needed > usable and not (record.finished or record.aborted):
            reason = (
                f"engine.{keys[0]} leaves {usable} usable blocks, so the cache cannot hold "
                f"request {record.index}, which needs {needed}."
            )
            return Ruling("bad-input", reason, refused_keys=keys[:1])
    return None


def _report_missing_refusal(case: Case, run: Run, requests: list[RequestResult]) -> None:
    if case.expect_refusal in (None, "pipeline"):  # Stages are welcome, if they are right.
        return
    message = f"vLLM should have refused this ({case.expect_refusal}), and did not."
    if columns := next((each.column_layers for each in requests if each.column_layers), None):
        message += f" Asked for layers {case.layers}, it saved {columns}."
    run.findings.append(Finding(kind="not-refused", message=message))


def _unmet_needs(case: Case, run: Run, events: Sequence[Event]) -> list[Condition]:
    unmet = [need for need in case.needs if need not in run.conditions | run.settings]
    runner = last(RunnerBuilt, events)
    if case.has_architecture and "graph-replay" in unmet and runner and not runner.has_graphs:
        run.note(NO_GRAPHS)
        unmet.remove("graph-replay")
    scheduler = last(SchedulerBuilt, events)
    if "past-windows" in unmet and scheduler and not scheduler.widest_window:
        unmet.remove("past-windows")
    return unmet
