"""Control runs: reruns without extraction, to see whether a failing model works at all.

A control runs without speculative decoding and without patches. If the control fails too, the
original failure says nothing about extraction or the drafter, so the case is reported as an error
rather than as a failure of vLLM.
"""

from ..cases import Case, Drafts, Request
from ..catalog import records
from ..formats.protocol import Job, new_result
from ..outcomes import CAUSES
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers
from .naming import name_findings

_SIMPLEST_ENGINE = {
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "async_scheduling": False,
}
_MODEL_SETTINGS = ("model_impl", "hf_overrides", "quantization", "block_size")
_COPIED_FIELDS = {"log", "device", "missing", "model", "card", "reference", "quantization"}


def run_model_control(workers: Workers, job: Job, timeout: float) -> Result | None:
    """Run the job's model in eager mode on one short prompt, without extraction.

    If the case has sampling settings, also run its own requests without extraction or a drafter. If
    it has a drafter, also run the model with that drafter in its default config. Return None if
    these runs pass. Otherwise return a result that says why the model cannot be tested, to replace
    the job's failure.
    """
    case = job.case
    image_prompt_lengths = [request.prompt_len for request in case.requests if request.image]
    control = Case(
        model=case.model,
        depth=case.depth,
        dtype=case.dtype,
        card=case.card,
        reference=case.reference,
        layers=[],
        engine=_SIMPLEST_ENGINE
        | {key: case.engine[key] for key in _MODEL_SETTINGS if key in case.engine},
        requests=[
            Request(
                prompt_len=max(image_prompt_lengths, default=30),
                max_tokens=3,
                image=bool(image_prompt_lengths),
                adapter=next((each.adapter for each in case.requests if each.adapter), None),
            )
        ],
    )
    control.requests[0].prompt_logprobs = any(each.prompt_logprobs for each in case.requests)
    failed = _run_control(workers, job, control, "The scaled-down model fails", "control", timeout)
    if not failed and any(request.sampling for request in case.requests):
        failed = failed_without_extraction(workers, job, timeout)
    return failed or _run_default_drafter_control(workers, job, control, timeout)


def _run_default_drafter_control(
    workers: Workers, job: Job, control: Case, timeout: float
) -> Result | None:
    """Check that the job's drafter runs at all, using its default config instead of the job's.

    `control` is the one-prompt case to which the drafter is added. If that run crashes, return an
    error result to replace the job's failure: ehs-repro generates the default config, so the crash
    may not be a fault in vLLM. Return None if it does not crash, or if the job has no drafter.
    """
    if not (drafts := job.case.drafts):
        return None
    default_drafts = Drafts(method=drafts.method, tokens=drafts.tokens, drafter=drafts.drafter)
    case = control.changed(drafts=default_drafts)
    plain = Job(name=job.name, case=case, directory=f"{job.directory}-stock")
    result = run_job(workers, plain, timeout).result
    if not any(finding.kind in ("exception", "crash") for finding in result.findings):
        return None
    reason = (
        "The scaled-down drafter fails even with its default config, on one request in eager "
        f"mode: {result.reason}"
    )
    return new_result(job, "reference", reason, **result.model_dump(include=_COPIED_FIELDS))


def failed_without_extraction(workers: Workers, job: Job, timeout: float) -> Result | None:
    """Run the job's engine settings and requests again, without extraction or a drafter.

    Return None if that passes. Otherwise return a result that says why the case cannot be tested,
    to replace the job's failure.
    """
    requests = [each.changed(right_drafts=[]) for each in job.case.requests]
    control = job.case.changed(layers=[], drafts=None, needs=[], races=False, requests=requests)
    return _run_control(
        workers, job, control, "These engine settings and requests fail", "plain", timeout
    )


def _run_control(
    workers: Workers, job: Job, control: Case, what: str, suffix: str, timeout: float
) -> Result | None:
    """Run `control`, a version of the job's case without extraction or a drafter.

    Return None if it passes, or fails only through a known bug that needs no extraction. Otherwise
    return a result to replace the job's failure. If vLLM itself failed, the reason starts with
    `what`, such as "The scaled-down model fails". `suffix` ends the name of the run's log folder.
    """
    plain = Job(name=job.name, case=control, directory=f"{job.directory}-{suffix}")
    result = name_findings(workers, run_job(workers, plain, timeout).result)
    is_explained = result.failed and all(
        each.bug and records.bug(each.bug).needs_no_extraction for each in result.findings
    )
    if result.passed or is_explained:
        return None
    seen = result.model_dump(include=_COPIED_FIELDS)
    if not CAUSES[result.cause].is_from_vllm:
        return new_result(job, result.cause, result.reason, **seen)
    without = "a drafter" if job.case.drafts else "extraction"
    return new_result(job, "reference", f"{what} even without {without}: {result.reason}", **seen)
