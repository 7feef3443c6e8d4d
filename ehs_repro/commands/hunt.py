"""The `hunt` command: searches for bugs with generated engine settings and workloads."""

from ..errors import Exit
from ..options import InstallationOptions, RunOptions, SearchOptions
from ..policy import Expected
from ..search import report
from ..search import running as hunting
from ..search.coverage import Coverage
from ..search.generate import engine_configurations
from ..search.variety import CYCLE, WITH_A_DRAFTER
from ..session import Session


def run_hunt(
    vllm_options: InstallationOptions,
    run: RunOptions,
    search: SearchOptions,
    seconds: float,
    workloads: int | None,
    only_drafters: bool,
) -> Exit:
    """Test vLLM with random engine settings and requests for `seconds`, and report the failures.

    Each failure is saved as a case file that reproduces it. `workloads` limits the number of
    request sets to run, and `only_drafters` makes every engine use speculative decoding with a
    drafter.
    """
    outputs = hunting.outputs_for(search)
    session = Session(run)
    cycle = (WITH_A_DRAFTER._replace(seconds_to_start=0),) if only_drafters else CYCLE
    with session.workers(vllm_options) as workers:
        coverage = Coverage()
        statistics, interrupted = hunting.search(
            session,
            workers,
            engine_configurations(search.seed, coverage=coverage, cycle=cycle),
            seconds,
            most_workloads=workloads,
            on_result=coverage.note,
        )
    reported = hunting.save_findings(
        statistics, search.out, vllm_options.as_arguments() + run.as_arguments()
    )
    report.print_findings(outputs.console, reported)
    report.print_coverage(outputs.console, statistics)
    release = workers.installation.version
    decision = hunting.decision_on(statistics, reported, Expected(release), interrupted)
    return hunting.finish(outputs, search.seed, release, statistics, reported, decision)
