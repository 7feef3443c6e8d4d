"""Runs the independent tests of `check` on all cores, under one progress display."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed

from ..reports.console import err, progress
from ..reports.terminal import say
from ..runner.workers import Workers


def run_concurrently(
    tests: dict[str, Callable[[], object]], workers: Workers, at_once: int
) -> None:
    """Start the tests in order, `at_once` at a time, and print each one's title when it starts.

    The first exception is raised without waiting for the other tests, so that a command that vLLM
    refuses is answered quickly.
    """

    def run(title: str) -> None:
        say(err, f"  {title}")
        tests[title]()

    pool = ThreadPoolExecutor(at_once)
    try:
        with progress("Running the fixed tests.", every_line=False) as show:
            for done, test in enumerate(as_completed(pool.submit(run, t) for t in tests), 1):
                test.result()
                show(f"{done} of {len(tests)} done")
    except KeyboardInterrupt:
        workers.stop()
        raise
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
