"""Runs pytest on vLLM's test files. running.py starts this script under `ehs-repro exec`.

Each file runs in its own forked process, because the tests leave global state behind.
"""

import faulthandler
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import pytest

from ehs_repro.worker.compat.preload import import_vllm

# The limit is on CPU time, not wall-clock time, so that a busy machine gives the same outcomes.
CPU_SECONDS_PER_TEST = 10
HANG_TIMEOUT_SECONDS = 180
LOCAL_HOSTS = (None, "", "localhost", "::1", "0.0.0.0", "::")
RAY = re.compile(r"ray(\.|$)")
MEMORY_LIMIT_BYTES = 10 << 30
DOWNLOAD_ERROR = re.compile(
    "LocalEntryNotFound|OfflineModeIsEnabled|Invalid repository ID|HF_HUB_OFFLINE|couldn't connect"
)


class Recorder:
    """A pytest plugin that appends each test's outcome to a file, as a line of JSON.

    A test's last line is the one that counts. Every test is first written as failed when it is
    collected, so that it still has an outcome if the process crashes.
    """

    def __init__(self, outcomes_path: str) -> None:
        self._outcomes_path = Path(outcomes_path)

    def _write(self, test: str, outcome: str, reason: str = "") -> None:
        # Restart the watchdog, which exits the process if nothing more is written in time. Unlike
        # pytest-timeout, it can also end a hang in compiled code.
        faulthandler.dump_traceback_later(HANG_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)
        with self._outcomes_path.open("a") as file:
            print(json.dumps({"id": test, "outcome": outcome, "reason": reason[:150]}), file=file)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        """Keep only the tests whose ids are in only.json, unless that list is empty."""
        if only := json.loads(self._outcomes_path.with_name("only.json").read_text()):
            items[:] = [item for item in items if item.nodeid in only]

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._write(item.nodeid, "failed", "the pytest process died during or before this test")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Any:
        """Fail a test that exceeds its limit of CPU time."""
        message = f"the test used over {CPU_SECONDS_PER_TEST} s of CPU time"
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail(message))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_PER_TEST, 1)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def pytest_collectreport(self, report: Any) -> None:
        """Write an outcome for a file that was skipped, or that failed, during collection."""
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            self._write(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.failed and DOWNLOAD_ERROR.search(
            report.longreprtext + report.capstdout + report.capstderr
        ):
            self._write(report.nodeid, "needs a download")
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            reason = crash.message if crash else report.longreprtext.splitlines()[-1]
            self._write(report.nodeid, "failed", reason.partition("\n")[0])
        elif report.when == "call":
            self._write(report.nodeid, "passed")


def stay_on_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse connections to other hosts, and DNS lookups of them. This is a `sys` audit hook.

    Some of vLLM's tests would otherwise download files, or look up this machine's own address.
    """
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    if host not in LOCAL_HOSTS and not str(host).startswith("127."):
        # The message matches DOWNLOAD_ERROR, so that the test is counted as needing a download.
        raise OSError(f"couldn't connect to {host}, because these tests may use only loopback")


def run_file(file: Path, outcomes_path: str) -> None:
    """Run pytest on one file with its output sent to a log, and then exit this process."""
    log = Path("logs", file).with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    sys.addaudithook(stay_on_loopback)
    # Make `import ray` fail, because a Ray cluster would connect to cloud metadata addresses.
    sys.modules.update({name: None for name in [*sys.modules, "ray"] if RAY.match(name)})
    options = ["-v", "--tb=short", "-pno:cacheprovider", "-pno:faulthandler"]
    pytest.main([*options, str(file)], plugins=[Recorder(outcomes_path)])
    sys.stdout.flush()
    os._exit(0)


def main(outcomes_path: str, *chosen: str) -> None:
    """Run the chosen test files and folders, with one file at a time on each core."""
    import_vllm()
    files = [f for path in map(Path, chosen) for f in sorted(path.rglob("test_*.py")) or [path]]
    running: dict[Any, Any] = {}
    for number, file in enumerate(files, 1):
        if len(running) == len(os.sched_getaffinity(0)):
            running.pop(wait(list(running))[0]).join()
        print(f"[{number}/{len(files)}] {file}", file=sys.stderr)
        child = multiprocessing.get_context("fork").Process(
            target=run_file, args=(file, outcomes_path)
        )
        child.start()
        running[child.sentinel] = child
    for child in running.values():
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
