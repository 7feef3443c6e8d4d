"""Tells "extraction is wrong" from "we cannot build or run this", by a control run.

A control has no speculation and no patch. If it goes wrong too, nothing is known about either.
"""

from ..cases import Case, Drafts, Request
from ..formats.protocol import Job, new_result
from ..outcomes import CAUSES
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers

_PLAIN = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
_PART_OF_THE_MODEL = ("model_impl", "hf_overrides", "quantization")
_SEEN = {"log", "device", "missing", "model", "card", "reference", "quantization"}


def failed_control(workers: Workers, job: Job, timeout: float) -> Result | None:
    """The job's result, if its model does not pass even eagerly and on one short prompt."""
    case = job.case
    pictured = [request.prompt_len for request in case.requests if request.image]
    control = Case(
        model=case.model,
        depth=case.depth,
        card=case.card,
        reference=case.reference,
        layers=[],
        engine=_PLAIN | {key: case.engine[key] for key in _PART_OF_THE_MODEL if key in case.engine},
        requests=[
            Request(prompt_len=max(pictured, default=30), max_tokens=3, image=bool(pictured))
        ],
    )
    control.requests[0].prompt_logprobs = any(each.prompt_logprobs for each in case.requests)
    failed = _failed(workers, job, control, "The shrunk model does not run right", timeout)
    return failed or _failed_with_a_stock_drafter(workers, job, control, timeout)


def _failed_with_a_stock_drafter(
    workers: Workers, job: Job, control: Case, timeout: float
) -> Result | None:
    """The drafter's config is ours, where the case does not change it, and may be what is wrong."""
    if not (drafts := job.case.drafts):
        return None
    stock = Drafts(method=drafts.method, tokens=drafts.tokens, drafter=drafts.drafter)
    case = control.changed(drafts=stock)
    plain = Job(name=job.name, case=case, directory=f"{job.directory}-stock")
    result = run_job(workers, plain, timeout).result
    if not any(finding.kind in ("exception", "crash") for finding in result.findings):
        return None
    reason = f"The shrunk drafter does not run even alone and eager: {result.reason}"
    return new_result(job, "reference", reason, **result.model_dump(include=_SEEN))


def failed_without_extraction(workers: Workers, job: Job, timeout: float) -> Result | None:
    """The job's result, if the same engine and workload do not pass with no speculation."""
    control = job.case.changed(layers=[], drafts=None, needs=[], races=False)
    control.requests = [each.changed(right_drafts=[]) for each in control.requests]
    return _failed(workers, job, control, "The same engine and workload fail", timeout)


def _failed(workers: Workers, job: Job, control: Case, what: str, timeout: float) -> Result | None:
    plain = Job(name=job.name, case=control, directory=f"{job.directory}-control")
    result = run_job(workers, plain, timeout).result
    if result.passed:
        return None
    seen = result.model_dump(include=_SEEN)
    if not CAUSES[result.cause].is_vllms_answer:
        return new_result(job, result.cause, result.reason, **seen)
    without = "a drafter" if job.case.drafts else "extraction"
    return new_result(job, "reference", f"{what} even without {without}: {result.reason}", **seen)
