"""Tells "extraction is wrong" from "we cannot build or run this", by a control run.

A control has no extraction and no patch. If it goes wrong too, nothing is known about extraction.
"""

from ..cases import Case, Request
from ..formats.protocol import Job, new_result
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers

# A wrong row beside right logits needs no control: the model was built and computed.
_IN_DOUBT = {"exception", "crash", "hang", "wrong-tokens", "wrong-logits"}
_PLAIN = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
_PART_OF_THE_MODEL = ("model_impl", "hf_overrides", "quantization")
_SEEN = {"log", "device", "missing", "model", "card", "reference", "quantization"}


def is_in_doubt(result: Result) -> bool:
    return any(finding.kind in _IN_DOUBT for finding in result.findings)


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
    return _failed(workers, job, control, "The shrunk model does not run right", timeout)


def failed_without_extraction(workers: Workers, job: Job, timeout: float) -> Result | None:
    """The job's result, if the same engine and workload do not pass with extraction off."""
    control = job.case.model_copy(update={"layers": [], "needs": [], "races": False})
    return _failed(workers, job, control, "The same engine and workload fail", timeout)


def _failed(workers: Workers, job: Job, control: Case, what: str, timeout: float) -> Result | None:
    plain = Job(name=job.name, case=control, directory=f"{job.directory}-control")
    result = run_job(workers, plain, timeout).result
    if result.cause is None:
        return None
    seen = result.model_dump(include=_SEEN)
    if result.cause not in ("vllm", "not-applicable", "bad-input"):
        return new_result(job, result.cause, result.reason, **seen)
    return new_result(job, "reference", f"{what} even without extraction: {result.reason}", **seen)
