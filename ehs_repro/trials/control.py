"""Tells "vLLM is wrong" from "we cannot build or compute this model", by a control run.

The control is the same shrunk model with no extraction and no patch, eager, on one short
prompt. If vLLM and Transformers part even there, nothing is known about extraction.
"""

from ..cases import Case, Request
from ..formats.protocol import Job, new_result
from ..results import Result
from ..runner.jobs import run_job
from ..runner.workers import Workers

# A wrong row beside right logits needs no control: the model was built and computed.
_IN_DOUBT = {"exception", "crash", "hang", "wrong-tokens", "wrong-logits"}
_PLAIN = {"enforce_eager": True, "enable_prefix_caching": False, "async_scheduling": False}
_PART_OF_THE_MODEL = ("model_impl", "hf_overrides")


def is_in_doubt(result: Result) -> bool:
    return any(finding.kind in _IN_DOUBT for finding in result.findings)


def failed_control(workers: Workers, job: Job, timeout: float) -> Result | None:
    """The job's result, if the control does not pass."""
    case = job.case
    pictured = [request.prompt_len for request in case.requests if request.image]
    control = Case(
        model=case.model,
        depth=case.depth,
        layers=[],
        engine=_PLAIN | {key: case.engine[key] for key in _PART_OF_THE_MODEL if key in case.engine},
        requests=[
            Request(prompt_len=max(pictured, default=30), max_tokens=3, image=bool(pictured))
        ],
    )
    plain = Job(name=job.name, case=control, directory=f"{job.directory}-control")
    result = run_job(workers, plain, timeout).result
    if result.cause is None:
        return None
    seen = result.model_dump(include={"log", "device", "missing", "model"})
    if result.cause not in ("vllm", "not-applicable", "bad-input"):
        return new_result(job, result.cause, result.reason, **seen)
    reason = f"The shrunk model does not run right even without extraction: {result.reason}"
    return new_result(job, "reference", reason, **seen)
