"""Turns what was observed into a verdict. Nothing else in the worker decides one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...cases import Case
from ...events import Event, Raised, RunnerBuilt, SchedulerBuilt, Stalled, last
from ...protocol import Job, new_result
from ...results import Finding, RequestResult, Result, Verdict
from ..models.base import Model
from .oracle import Oracle
from .records import Files, Run
from .timeline import follow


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
    case, run = job.case, follow(job.case, events)
    fields = _facts(model, events)
    if raised := last(Raised, events):
        verdict, reason = _after_exception(case, run, raised)
        fields |= _observed(run) if verdict == "fail" else {}
        fields["bad_input"] = raised.owner == "input"
    elif not run.by_name:
        verdict, reason = "pass", "The engine was built."
    else:
        assert model, "an engine that served requests had a model"
        stalled = last(Stalled, events)
        requests = [] if stalled else Oracle(case, model, run, earlier).judge(files)
        verdict, reason = _after_run(case, run, requests)
        raw = [request.raw_abs_diff for request in requests if request.raw_abs_diff is not None]
        fields |= _observed(run) | {"requests": requests, "raw_abs_diff": max(raw, default=None)}
        # Zero is kept for passes, so that a check for `== 0` is a check for a pass.
        fields["max_abs_diff"] = (verdict == "fail" and _worst(requests)) or None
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


def _observed(run: Run) -> dict[str, Any]:
    by_index = {record.index: record for record in run.requests}
    for finding in run.findings:
        whose = run if finding.request is None else by_index[finding.request]
        finding.edges = sorted(whose.conditions)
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


def _after_run(case: Case, run: Run, requests: list[RequestResult]) -> tuple[Verdict, str]:
    if case.expect_refusal:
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


def _after_exception(case: Case, run: Run, raised: Raised) -> tuple[Verdict, str]:
    message = f"{raised.error}: {raised.text} (at {raised.source})"
    if raised.owner == "unsupported":
        return "skip", raised.text
    if raised.owner in ("input", "patch", "virtual-gpu"):
        return "error", raised.text
    if raised.refusal and raised.refusal == case.expect_refusal:
        return "pass", f"vLLM refused it, as it should: {raised.text}"
    if raised.refusal and raised.refusal != "layer-ids":  # Ids that a case accepts are valid.
        return "skip", f"vLLM refuses this by design: {raised.text}"
    if raised.owner == "harness":
        return "error", f"A fault in the harness: {message}"
    run.findings.append(
        Finding(kind="exception", message=message, step=run.step, source=raised.source)
    )
    return "fail", run.findings[0].message
