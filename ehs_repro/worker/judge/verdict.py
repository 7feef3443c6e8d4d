"""Turns what was observed into a verdict. Nothing else in the worker decides one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...cases import Case
from ...formats.events import Deadlocked, Event, Raised, RunnerBuilt, SchedulerBuilt, Stalled, last
from ...formats.protocol import NO_GRAPHS, REFUSED, Job, new_result
from ...results import Finding, RequestResult, Result, Verdict
from ..models.base import Model
from .oracle import Oracle
from .records import Files, Run
from .timeline import follow

_WHOSE = {
    "patch": "A fault in a patch",
    "harness": "A fault in the harness",
    "reference": "There is no reference",
    "virtual-gpu": "A limit of the virtual GPU",
    "machine": "A limit of this machine",
}
_CACHE_SIZES = ("num_gpu_blocks_override", "kv_cache_memory_bytes", "gpu_memory_utilization")


@dataclass(frozen=True)
class Judged:
    result: Result
    trace: list[str]


def judge(
    job: Job,
    model: Model | None,
    events: Sequence[Event],
    files: Files,
    earlier: Sequence[list[int]] = (),
) -> Judged:
    """`earlier` has the tokens of the requests that the same engine served before these.

    With no request added, it says whether the engine was built.
    """
    if job.late_stream is not None:  # Nothing has watched the cache.
        events = [
            e.model_copy(update={"cache_shape": None}) if isinstance(e, RunnerBuilt) else e
            for e in events
        ]
    case, run = job.case, follow(job.case, events)
    fields = _facts(model, events)
    raised = _most_telling([event for event in events if isinstance(event, Raised)])
    requests: list[RequestResult] = []
    was_cut_short = bool(raised or last(Stalled, events))
    if last(Deadlocked, events) or (raised and raised.owner == "storage"):
        raised = None  # It follows from the harness's own doing.
    if model and run.by_name:
        requests = Oracle(case, model, run, earlier).judge(files, was_cut_short)
    raised = raised or _cannot_be_served(case, run, events)
    if raised:
        verdict, reason = _after_exception(job, run, raised)
        fields |= {"bad_input": raised.owner == "input", "refused_keys": raised.keys}
        fields["missing"] = raised.missing
    elif run.by_name or run.findings:
        case = _without_impossible_needs(case, run, events)
        verdict, reason = _after_run(case, run, requests)
    else:
        verdict, reason = "pass", "The engine was built."
    if verdict == "fail" and model and (keys := model.changed_by(case.engine)):
        verdict = "error"
        reason = f"engine.{keys[0]} changes what the model computes, so it cannot be judged."
    elif verdict == "fail" or not raised:
        fields |= _observed(run, case.ranks > 1) | {"requests": requests}
        for key in ("raw_abs_diff", "relative_diff"):
            measured = [diff for request in requests if (diff := getattr(request, key)) is not None]
            fields[key] = max(measured, default=None)
        # Zero is kept for passes, so that a check for `== 0` is a check for a pass.
        fields["max_abs_diff"] = (verdict == "fail" and _worst(requests)) or None
    if verdict == "fail":  # Its message may have gained a rank.
        reason = run.findings[0].message
    if verdict == "pass":
        fields["max_abs_diff"] = 0.0
    return Judged(new_result(job, verdict, reason, **fields), run.trace)


def _facts(model: Model | None, events: Sequence[Event]) -> dict[str, Any]:
    scheduler, runner = last(SchedulerBuilt, events), last(RunnerBuilt, events)
    if not (model and scheduler and runner):
        return {}
    return {
        "tolerance": model.tolerance or None,
        "runner": runner.runner,
        "block_size": scheduler.block_size,
        "enforce_eager": scheduler.enforce_eager,
    }


def _observed(run: Run, has_ranks: bool) -> dict[str, Any]:
    by_index = {record.index: record for record in reversed(run.requests)}
    for finding in run.findings:
        whose = run if finding.request is None else by_index[finding.request]
        # A request's completions each meet conditions of their own.
        own = [record.conditions for record in run.requests if record.index == finding.request]
        finding.edges = sorted(whose.conditions.union(*own))
        finding.rank = getattr(whose, "rank", None) if finding.rank is None else finding.rank
        if not has_ranks:
            finding.rank = None
        elif finding.rank is not None:
            finding.message = f"On rank {finding.rank}: {finding.message}"
    blamed = [by_index[f.request] for f in run.findings if f.request is not None]
    return {
        "findings": run.findings,
        "mismatch_requests": sorted({record.index for record in blamed}),
        "notes": run.notes,
        "edges": sorted(run.conditions),
        "steps": run.step,
        "cache": next((record.cache for record in blamed if record.cache), run.cache),
    }


def _worst(requests: list[RequestResult]) -> float | None:
    diffs = [request.max_abs_diff for request in requests]
    return None if None in diffs else max(filter(None, diffs), default=0.0)


def _without_impossible_needs(case: Case, run: Run, events: Sequence[Event]) -> Case:
    runner = last(RunnerBuilt, events)
    if not (case.has_architecture and "graph-replay" in case.needs and runner) or runner.has_graphs:
        return case
    run.note(NO_GRAPHS)
    return case.model_copy(update={"needs": [n for n in case.needs if n != "graph-replay"]})


def _after_run(case: Case, run: Run, requests: list[RequestResult]) -> tuple[Verdict, str]:
    if case.expect_refusal not in (None, "pipeline"):  # Stages are welcome, if they are right.
        columns = next((r.column_layers for r in requests if r.column_layers), None)
        held = f" Asked for layers {case.layers}, it saved {columns}." if columns else ""
        message = f"vLLM should have refused this ({case.expect_refusal}), and did not.{held}"
        run.findings.append(Finding(kind="not-refused", message=message))
    if run.findings:
        return "fail", run.findings[0].message
    if unmet := ", ".join(need for need in case.needs if need not in run.conditions):
        return (
            "error",
            f"The case needs {unmet}, which did not arise, so a pass would mean nothing.",
        )
    if _worst(requests) != 0:
        return "error", "Not every request could be compared."
    return "pass", ""


def _most_telling(raised: list[Raised]) -> Raised | None:
    """vLLM's own error may only follow from an earlier one of somebody else's."""
    return min(
        raised, key=lambda each: (each.owner == "storage", each.owner == "vllm"), default=None
    )


def _cannot_be_served(case: Case, run: Run, events: Sequence[Event]) -> Raised | None:
    """Some releases accept a cache that a request can never fit, and then wait."""
    scheduler = last(SchedulerBuilt, events)
    if not (scheduler and last(Stalled, events)):
        return None
    usable = scheduler.num_blocks - 1  # One is reserved.
    for record in run.requests:
        tokens = len(record.prompt) + len(record.output) + scheduler.lookahead
        tokens = min(tokens + scheduler.draft_tokens * bool(record.output), scheduler.max_model_len)
        needed = sum(1 if g.is_recurrent else -(-tokens // g.block_size) for g in scheduler.groups)
        keys = [key for key in _CACHE_SIZES if key in case.engine]
        if keys and needed > usable and not (record.finished or record.aborted):
            text = (
                f"engine.{keys[0]} leaves {usable} usable blocks, so the cache cannot hold "
                f"request {record.index}, which needs {needed}."
            )
            return Raised(owner="input", error="", text=text, source="", keys=keys[:1])
    return None


def _after_exception(job: Job, run: Run, raised: Raised) -> tuple[Verdict, str]:
    message = f"{raised.error}: {raised.text} (at {raised.source})"
    if raised.owner == "input" or raised.error == "PatchError":
        return "error", raised.text
    if raised.owner == "reference":
        message = f"{raised.text}."
    is_recorded = job.case.model in (job.recorded_skips or ())
    if raised.owner in ("reference", "virtual-gpu") and is_recorded:
        return "skip", f"{_WHOSE[raised.owner]}: {message}"
    if raised.owner in _WHOSE:
        return "error", f"{_WHOSE[raised.owner]}: {message}"
    is_expected = raised.refusal and raised.refusal == job.case.expect_refusal
    # Ids that the case format accepts are valid ones, and a cache's size is bad input by now.
    lacking = raised.feature if raised.owner == "unsupported" else raised.refusal
    is_skip = raised.owner == "unsupported" or lacking in ("chunked-prefill", "runner-feature")
    if lacking == "architecture" and job.case.has_architecture and not run.by_name:
        is_skip, lacking = True, job.case.model
    if not (is_expected or is_skip):
        run.findings.append(
            Finding(
                kind="exception",
                message=message,
                step=run.step,
                source=raised.source,
                rank=raised.rank,
            )
        )
    if run.findings:
        return "fail", run.findings[0].message
    if is_expected:
        return "pass", f"vLLM refused it, as it should: {raised.text}"
    reason = REFUSED * bool(raised.refusal) + raised.text
    if lacking and job.recorded_skips is not None and lacking not in job.recorded_skips:
        doubt = "The case would skip, but no such skip is recorded for this release"
        return "error", f"{doubt}: {reason}"
    return "skip", reason
