"""Reads the arguments, scales them down, searches, and tries remedies."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from ...cases import Case
from ...errors import Exit, InputError
from ...reports import hunt as report
from ...reports.console import console_beside, err, write_report
from ...reports.terminal import say
from ...results import Result
from ...runner.cases import run_job
from ...runner.questions import parse_serve_arguments
from ...searches import Reported
from ..hunt import session as hunting
from ..options import RunOptions, TargetOptions
from ..session import Session
from .remedies import find_remedy
from .scale import plan_for
from .workloads import check_rounds


def run_check(
    target: TargetOptions,
    run: RunOptions,
    arguments: list[str] | None,
    seconds: float,
    seed: int,
    out: Path,
    json: Path | None,
) -> Exit:
    console = console_beside(json)
    hunting.check_out_folder(out)
    session = Session(run)
    with session.workers(target) as workers:

        def run_case(case: Case) -> Result:
            return run_job(workers, session.job(workers, "check", case), run.timeout).result

        def with_remedy(found: Reported) -> Reported:
            return replace(found, avoid=find_remedy(found.bug.case, found.bug.result, run_case))

        say(err, f"Reading the arguments with vLLM {workers.target.version}'s own parser.")
        given = parse_serve_arguments(workers, _after_serve(arguments or []), run.timeout)
        plan = plan_for(given, session.connector)
        session.connector = plan.connector
        tried = run_case(plan.cases[-1])
        if "enable_chunked_prefill" not in given and tried.verdict == "skip":
            plan = plan_for(given | {"enable_chunked_prefill": False}, session.connector)
            plan.changes.append("Added --no-enable-chunked-prefill, which this release demands.")
            tried = run_case(plan.cases[-1])
        if tried.bad_input or tried.verdict == "skip":
            raise InputError(f"These arguments cannot be checked: {tried.reason}")
        rounds = check_rounds(seed, plan.cases)
        tally, interrupted = hunting.search(session, workers, rounds, seconds, shrinks_engine=False)
        reported = hunting.save_findings(tally, out, target.as_arguments() + run.as_arguments())
        if not interrupted:
            with ThreadPoolExecutor(run.at_once) as pool:
                reported = list(pool.map(with_remedy, reported))
    say(console, "\n".join(["", *plan.changes]))
    report.print_findings(console, reported)
    report.print_coverage(console, tally)
    say(console, f"Not exercised: {'; '.join(plan.not_exercised)}.")
    if not (reported or interrupted or tally.errors):
        say(console, "Nothing was found with these arguments.", "green")
    more = {"changes": plan.changes, "not_exercised": plan.not_exercised}
    write_report(json, report.as_json(workers.target.version, seed, tally, reported, **more))
    return hunting.status_of(tally, interrupted)


def _after_serve(words: list[str]) -> list[str]:
    """People paste the whole command."""
    for prefix in (["vllm", "serve"], ["serve"]):
        if words[: len(prefix)] == prefix:
            return words[len(prefix) :]
    return words
