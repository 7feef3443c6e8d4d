"""Tests a drafter on one rank and then on two tensor-parallel ranks, and merges the results."""

from ..cases import Request
from ..formats.protocol import Job
from ..runner.jobs import Outcome
from ..runner.workers import Workers
from .control import failed_without_extraction
from .single import run_with_follow_ups

_REQUESTS = [
    Request(prompt_len=3, max_tokens=4, right_drafts=[1]),
    Request(prompt_len=10, max_tokens=2),
]


def run_on_one_and_two_ranks(workers: Workers, job: Job, timeout: float) -> Outcome:
    """Run a drafter's test, and if it passes, run two short requests with tensor_parallel_size=2.

    If vLLM refuses two ranks, or fails on them even without the drafter, the single-rank pass
    stands and gets a note.
    """
    one = run_with_follow_ups(workers, job, timeout)
    if not one.result.passed:
        return one
    engine = {key: job.case.engine[key] for key in job.case.engine.keys() - {"compilation_config"}}
    case = job.case.changed(
        engine=engine | {"tensor_parallel_size": 2, "enforce_eager": True},
        requests=_REQUESTS,
        needs=["tensor-ranks", "drafts-mixed"],
    )
    on_two = job.follow_up("-ranks", case=case)
    two = run_with_follow_ups(workers, on_two, timeout, failed_without_extraction).result
    if two.cause in ("not-applicable", "reference") or two.refused_keys:
        one.result.notes.append(
            f"With two ranks, there is no verdict, so only the single-rank run counts. {two.reason}"
        )
        return one
    shown = (two if two.cause else one.result).with_code_paths_of([one.result, two])
    shown.edges = sorted({*one.result.edges, *two.edges})
    shown.seconds = round(one.result.seconds + two.seconds, 2)
    return Outcome(shown, one.trace)
