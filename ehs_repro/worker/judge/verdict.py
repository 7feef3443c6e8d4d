"""Turns what was observed into a verdict. Nothing else in the worker decides one."""

import resource
import traceback
from typing import Any

import torch
from pydantic import ValidationError

from ...cases import Case
from ...errors import InputError
from ...protocol import Job, crash_finding, new_result
from ...results import Finding, RequestResult, Result, Verdict
from ...virtual_gpu.errors import NoStandInError
from .. import blame
from ..compat import releases
from ..compat.preload import on_virtual_gpu
from .records import Run


class PatchError(Exception):
    """A patch could not be applied, which says nothing about vLLM."""


def _result(job: Job, case: Case, verdict: Verdict, reason: str, **fields: Any) -> Result:
    return new_result(
        job.model_copy(update={"case": case}),
        verdict,
        reason,
        torch=str(torch.__version__),
        cuda_runtime=torch.version.cuda,
        device="virtual" if on_virtual_gpu() else "cuda",
        peak_memory_mb=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        **fields,
    )


def _observed(run: Run) -> dict[str, Any]:
    for finding in run.findings:
        played = None if finding.request is None else run.requests[finding.request]
        finding.edges = sorted(played.edges if played else run.edges)
    blamed = [run.requests[f.request] for f in run.findings if f.request is not None]
    return {
        "findings": run.findings,
        "mismatch_requests": sorted({played.index for played in blamed}),
        "notes": run.notes,
        "edges": sorted(run.edges),
        "steps": run.step,
        "cache": next((played.cache for played in blamed if played.cache), run.cache),
    }


def from_run(
    job: Job, case: Case, run: Run, requests: list[RequestResult], **fields: Any
) -> Result:
    if case.expect_refusal:
        columns = next((r.column_layers for r in requests if r.column_layers), None)
        held = f" Asked for layers {case.layers}, it saved {columns}." if columns else ""
        message = f"vLLM should have refused this ({case.expect_refusal}), and did not.{held}"
        run.findings.append(Finding(kind="not-refused", message=message))
    diffs = [request.max_abs_diff for request in requests]
    worst = None if None in diffs else max(filter(None, diffs), default=0.0)
    raw = max((r.raw_abs_diff for r in requests if r.raw_abs_diff is not None), default=None)
    fields |= _observed(run) | {"requests": requests, "raw_abs_diff": raw}
    if run.findings:
        # Zero is kept for passes, so that a check for `== 0` is a check for a pass.
        return _result(
            job, case, "fail", run.findings[0].message, max_abs_diff=worst or None, **fields
        )
    if unmet := [edge for edge in case.needs if edge not in run.edges]:
        reason = (
            f"The case needs {', '.join(unmet)}, which did not arise, so a pass would mean nothing."
        )
        return _result(job, case, "error", reason, **fields)
    if worst != 0:
        return _result(job, case, "error", "Not every request could be compared.", **fields)
    return _result(job, case, "pass", "", max_abs_diff=0.0, **fields)


def from_exception(
    job: Job, error: Exception, case: Case | None = None, run: Run | None = None, **fields: Any
) -> Result:
    traceback.print_exception(error)
    case, run = case or job.case, run or Run([])
    said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    text = " ".join(said.removeprefix("Value error, ").split())[:500]
    refusal = releases.refusal_in(error)
    if isinstance(error, releases.UnsupportedError):
        return _result(job, case, "skip", text)
    if isinstance(error, (InputError, PatchError, NoStandInError)):
        return _result(job, case, "error", text, bad_input=isinstance(error, InputError))
    if refusal and refusal == case.expect_refusal:
        return _result(
            job, case, "pass", f"vLLM refused it, as it should: {text}", max_abs_diff=0.0
        )
    if refusal and refusal != "layer-ids":  # Ids that the case format accepts are valid ones.
        return _result(job, case, "skip", f"vLLM refuses this by design: {text}")
    frame = blame.culprit(error)
    source = blame.place(frame.filename, frame.lineno)
    message = f"{type(error).__name__}: {text} (at {source})"
    if blame.is_harness(frame.filename):
        return _result(job, case, "error", f"A fault in the harness: {message}")
    run.findings.append(Finding(kind="exception", message=message, step=run.step, source=source))
    return _result(job, case, "fail", run.findings[0].message, **fields | _observed(run))


def died(job: Job, status: int) -> Result:
    finding = crash_finding(status)
    return _result(job, job.case, "fail", finding.message, findings=[finding])


def ready(job: Job, case: Case, **fields: Any) -> Result:
    return _result(job, case, "pass", "The engine was built.", max_abs_diff=0.0, **fields)
