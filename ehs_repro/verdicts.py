"""Making results, comparing them with recorded failures, and the exit status they give."""

import signal
from pathlib import Path
from typing import Any

from .cases import Case
from .errors import Exit
from .protocol import Job
from .results import Finding, Result, Verdict


def new_result(job: Job, verdict: Verdict, reason: str, **observed: Any) -> Result:
    engine, lengths = job.case.engine, [request.prompt_len for request in job.case.requests]
    stated: dict[str, Any] = {
        "enforce_eager": engine.get("enforce_eager", False),
        "mask_padding": any(Path(patch).name == "mask_padding.py" for patch in job.patches),
        "prompt_lengths": lengths,
        "total_prompt_tokens": sum(lengths),
        "block_size": engine.get("block_size"),
        "num_gpu_blocks_override": engine.get("num_gpu_blocks_override"),
    }
    return Result(case=job.name, verdict=verdict, reason=reason, **stated | observed)


def crash_finding(status: int | None) -> Finding:
    if status is None:
        how = "ended"
    elif status < 0:
        how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
    else:
        how = f"exited with status {status}"
    return Finding(kind="crash", message=f"vLLM's process {how} before the case was done.")


def apply_expectation(result: Result, case: Case, release: str) -> Result:
    """A fault of the harness is never what was expected."""
    known = case.known_failure(release)
    if known is None or result.verdict == "error":
        return result
    if result.verdict != "fail":
        expectation = "missing"
    elif any(known.symptom.matches(finding) for finding in result.findings):
        expectation = "known"
    else:
        expectation = "different"
    return result.model_copy(update={"expectation": expectation})


def exit_status(results: list[Result]) -> Exit:
    if any(result.bad_input for result in results):
        return Exit.BAD_INPUT
    failed = any(result.verdict == "fail" and not result.accepted for result in results)
    if failed or any(result.expectation == "missing" for result in results):
        return Exit.FAILED
    if any(result.verdict == "error" for result in results):
        return Exit.NO_VERDICT
    return Exit.BAD_INPUT if all(result.verdict == "skip" for result in results) else Exit.PASSED
