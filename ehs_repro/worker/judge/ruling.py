"""Decides whether a run passed and, if not, what is responsible, such as vLLM or the input.

`policy.py` derives the final verdict from that cause.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ...cases import Case
from ...formats.events import (
    CacheGroup,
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
# When vLLM rejects a configuration for one of these reasons, the release does not support the
# feature. Rejected layer ids are not listed, because the case format accepts only valid ids. A
# rejected cache size has already been reported as bad input.
_REFUSED_FEATURES = ("chunked-prefill", "parallel-eagle3", "runner-feature")


@dataclass(frozen=True)
class Ruling:
    """The judge's decision on a run: a pass, or the cause that kept it from passing.

    `cause`, such as a vLLM fault or bad input, is None for a pass. The other fields are copied to
    the `Result` fields of the same names.
    """

    cause: Cause | None
    reason: str = ""
    """Empty for a failure, whose reason is the message of its first finding."""
    lacks: list[str] = field(default_factory=list)
    """The features that the case needs and the vLLM under test does not support."""
    refused_keys: list[str] = field(default_factory=list)
    """The case's engine settings that vLLM rejected or cannot work with."""
    missing: str | None = None
    """The kernel, vLLM symbol or architecture that was not found."""


def rule_on_start(case: Case, model: Model | None, run: Run, events: Sequence[Event]) -> Ruling:
    """Decide whether the engine started correctly and, if not, what is responsible."""
    if raised := _deciding_exception(events):
        return _after_exception(case, model, run, raised)
    if run.findings:
        return _failure(case, model)
    if part := unseen_at_start(events):
        return _not_observed(part)
    return Ruling(None, "The engine was built.")


def rule_on_run(
    job: Job, model: Model, run: Run, requests: list[RequestResult], events: Sequence[Event]
) -> Ruling:
    """Decide whether a run of the case's requests passed and, if not, what is responsible.

    A pass requires more than the absence of findings. Every part of the run must have been logged,
    the conditions in the case's `needs` list must have occurred, and every request must have been
    compared with its expected output.
    """
    case = job.case
    if raised := _deciding_exception(events):
        return _after_exception(case, model, run, raised)
    if too_small := _cache_too_small(case, run, events):
        return too_small
    ran_to_completion = not any(
        isinstance(event, (Raised, Stalled, Deadlocked)) for event in events
    )
    if ran_to_completion and (part := unseen_in_run(job, model, run, requests, events)):
        return _not_observed(part)
    _report_missing_refusal(case, run, requests)
    if run.findings:
        return _failure(case, model)
    if unmet := ", ".join(_unmet_needs(case, run, events)):
        reason = (
            f"The case needs {unmet}, which did not occur, so the run did not test what the case "
            "is for. Change the requests or engine settings, or the case's `needs` list."
        )
        return Ruling("no-evidence", reason)
    if not requests or any(request.max_abs_diff != 0 for request in requests):
        reason = (
            "Nothing was found wrong, but some requests could not be compared with the expected "
            "output, so the run does not count as a pass."
        )
        return Ruling("no-evidence", reason)
    return Ruling(None)


def _deciding_exception(events: Sequence[Event]) -> Raised | None:
    """Return the logged exception that explains the run's failure, or None if none does.

    An exception from outside vLLM is preferred, because one inside vLLM may be only its
    consequence. Exceptions that ehs-repro provoked do not count: an injected storage failure, and
    errors from stopping deadlocked ranks.
    """
    raised = [event for event in events if isinstance(event, Raised)]
    # Prefer an error from outside vLLM, because an error in vLLM may be only its consequence.
    first = min(raised, key=lambda e: (e.owner == "storage", e.owner == "vllm"), default=None)
    # An error logged before a deadlock may have caused it, by leaving the other ranks waiting.
    # Errors after a deadlock come from the harness stopping the ranks.
    trouble = next((event for event in events if isinstance(event, (Logged, Deadlocked))), None)
    if first is None or first.owner == "storage" or isinstance(trouble, Deadlocked):
        return None
    return first


def _after_exception(case: Case, model: Model | None, run: Run, raised: Raised) -> Ruling:
    """Decide the outcome of a run that raised, and add a finding if vLLM is at fault."""
    if raised.owner not in ("vllm", "not-applicable", "storage"):
        return Ruling(raised.owner, raised.reason, [], raised.keys, raised.missing)
    by_design = _refusal_by_design(case, run, raised)
    if by_design is None:
        run.findings.append(_exception(raised, run.step))
    return by_design if by_design and not run.findings else _failure(case, model)


def _refusal_by_design(case: Case, run: Run, raised: Raised) -> Ruling | None:
    """Return the outcome if the exception deliberately rejects the configuration, or else None.

    The case passes if it expects that rejection, and is skipped if the feature is unsupported. A
    rejection that is neither expected nor about an unsupported feature also gives None.
    """
    if raised.owner == "not-applicable":
        return Ruling("not-applicable", raised.text, [raised.feature] if raised.feature else [])
    if raised.refusal is None:
        return None
    if raised.refusal == case.expect_refusal:
        run.reach("refusal")
        return Ruling(None, f"vLLM refused the configuration, as the case expects: {raised.text}")
    refuses_architecture = raised.refusal == "architecture" and case.has_architecture
    if raised.refusal in _REFUSED_FEATURES or (refuses_architecture and not run.by_name):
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
    """Return the outcome of a run with findings, which is normally that vLLM is at fault.

    The run has no verdict instead if an engine setting, such as `hf_overrides`, legitimately
    changes what the model computes.
    """
    if model and (keys := model.output_changing_keys(case.engine)):
        reason = (
            f"engine.{keys[0]} changes what the model computes, so the output cannot be compared "
            "with the reference. Remove that setting to get a verdict."
        )
        return Ruling("reference", reason)
    return Ruling("vllm")


def _not_observed(part: str) -> Ruling:
    reason = (
        f"A fault in the harness (ehs-repro): it failed to observe {part}, so it cannot say "
        "whether vLLM is correct. Upgrade ehs-repro, or report this to its maintainers."
    )
    return Ruling("no-evidence", reason)


def _fewest_blocks(group: CacheGroup, tokens: int) -> int:
    """Return the fewest blocks of a cache group with which a request of this length can run."""
    if group.is_recurrent or not group.has_slot_per_token:
        return 1
    return math.ceil(min(tokens, group.window or tokens) / group.block_size)


def _cache_too_small(case: Case, run: Run, events: Sequence[Event]) -> Ruling | None:
    """Return a bad-input ruling if the engine stalled on a request too large for the KV cache.

    Return None otherwise, or if the case does not set the cache's size. Some releases accept such a
    size at startup, and then wait forever.
    """
    scheduler = last(SchedulerBuilt, events)
    keys = [key for key in _CACHE_SIZES if key in case.engine]
    if not (scheduler and keys and last(Stalled, events)):
        return None
    usable = scheduler.num_blocks - 1  # vLLM reserves one block.
    for record in run.requests:
        drafts = scheduler.draft_tokens if record.output else 0
        tokens = len(record.prompt) + len(record.output) + scheduler.lookahead + drafts
        tokens = min(tokens, scheduler.max_model_len)
        needed = sum(_fewest_blocks(group, tokens) for group in scheduler.groups)
        if needed > usable and not (record.finished or record.aborted):
            reason = (
                f"engine.{keys[0]} leaves {usable} usable blocks, so the cache cannot hold "
                f"request {record.index}, which needs {needed}. Increase that setting."
            )
            return Ruling("bad-input", reason, refused_keys=keys[:1])
    return None


def _report_missing_refusal(case: Case, run: Run, requests: list[RequestResult]) -> None:
    """Add a finding if the case expects vLLM to refuse its configuration, since vLLM ran it."""
    # vLLM may accept pipeline parallelism, provided that the output is correct.
    if case.expect_refusal in (None, "pipeline"):
        return
    message = (
        "vLLM ran a configuration that it should have rejected with an error "
        f'(expect_refusal = "{case.expect_refusal}").'
    )
    if columns := next((each.column_layers for each in requests if each.column_layers), None):
        legend = " (None means that the saved data matches no layer)" if None in columns else ""
        message += f" When vLLM was asked for layers {case.layers}, it saved {columns}{legend}."
    run.findings.append(Finding(kind="not-refused", message=message))


def _unmet_needs(case: Case, run: Run, events: Sequence[Event]) -> list[Condition]:
    """Return the conditions in the case's `needs` list that did not occur in the run.

    "graph-replay" is excused for a real architecture that vLLM runs without CUDA graphs, and
    "past-windows" for a model with no attention window.
    """
    unmet = [need for need in case.needs if need not in run.conditions | run.settings]
    runner = last(RunnerBuilt, events)
    if case.has_architecture and "graph-replay" in unmet and runner and not runner.has_graphs:
        run.note(NO_GRAPHS)
        unmet.remove("graph-replay")
    scheduler = last(SchedulerBuilt, events)
    if "past-windows" in unmet and scheduler and not scheduler.widest_window:
        unmet.remove("past-windows")
    return unmet
