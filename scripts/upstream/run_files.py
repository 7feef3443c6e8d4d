"""Under `exec`: pytest on each file in a fork of its own, as the tests leave state behind."""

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

CPU_SECONDS_FOR_A_TEST = 10  # Not by the clock, so that a busy machine gives the same count.
SECONDS_FOR_A_HANG = 180
LOCAL_HOSTS = (None, "", "localhost", "::1", "0.0.0.0", "::")
RAY = re.compile(r"ray(\.|$)")
MOST_BYTES = 10 << 30
NO_DOWNLOAD = re.compile(
    "LocalEntryNotFound|OfflineModeIsEnabled|Invalid repository ID|HF_HUB_OFFLINE|couldn't connect"
)


class Recorder:
    """A line for each stage of a test. The last one stands, so a crash leaves its own."""

    def __init__(self, record: str) -> None:
        self._record = Path(record)

    def _write(self, test: str, outcome: str, cause: str = "") -> None:
        # This also ends a hang in compiled code, which pytest-timeout cannot interrupt.
        faulthandler.dump_traceback_later(SECONDS_FOR_A_HANG, exit=True, file=sys.__stderr__)
        with self._record.open("a") as file:
            print(json.dumps({"id": test, "outcome": outcome, "cause": cause[:150]}), file=file)

    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if only := json.loads(self._record.with_name("only.json").read_text()):
            items[:] = [item for item in items if item.nodeid in only]

    def pytest_collection_finish(self, session: Any) -> None:
        for item in session.items:
            self._write(item.nodeid, "failed", "the process died in or before it")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self) -> Any:
        late = f"over {CPU_SECONDS_FOR_A_TEST} s of CPU time"
        signal.signal(signal.SIGPROF, lambda *_: pytest.fail(late))
        signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS_FOR_A_TEST, 1)
        try:
            return (yield)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.pytest_runtest_logreport(report)

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.skipped:
            reason = (
                report.longrepr[2] if isinstance(report.longrepr, tuple) else "expected to fail"
            )
            self._write(report.nodeid, "skipped", reason.removeprefix("Skipped: "))
        elif report.failed and NO_DOWNLOAD.search(
            report.longreprtext + report.capstdout + report.capstderr
        ):
            self._write(report.nodeid, "needs a download")
        elif report.failed:
            crash = getattr(report.longrepr, "reprcrash", None)
            cause = crash.message if crash else report.longreprtext.splitlines()[-1]
            self._write(report.nodeid, "failed", cause.partition("\n")[0])
        elif report.when == "call":
            self._write(report.nodeid, "passed")


def stay_on_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. Some of vLLM's tests would download files, or look up their own address."""
    host = None
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    if host not in LOCAL_HOSTS and not str(host).startswith("127."):
        raise OSError(f"couldn't connect to {host}, as these tests stay on loopback")


def run_file(file: Path, record: str) -> None:
    log = Path("logs", file).with_suffix(".log")
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    sys.addaudithook(stay_on_loopback)
    # A Ray cluster that a test started would dial cloud metadata addresses.
    sys.modules.update({name: None for name in [*sys.modules, "ray"] if RAY.match(name)})
    options = ["-v", "--tb=short", "-pno:cacheprovider", "-pno:faulthandler"]
    pytest.main([*options, str(file)], plugins=[Recorder(record)])
    sys.stdout.flush()
    os._exit(0)


def main(record: str, *chosen: str) -> None:
    import_vllm()
    files = [f for path in map(Path, chosen) for f in sorted(path.rglob("test_*.py")) or [path]]
    running: dict[Any, Any] = {}
    for number, file in enumerate(files, 1):
        if len(running) == len(os.sched_getaffinity(0)):
            running.pop(wait(list(running))[0]).join()
        print(f"[{number}/{len(files)}] {file}", file=sys.stderr)
        child = multiprocessing.get_context("fork").Process(target=run_file, args=(file, record))
        child.start()
        running[child.sentinel] = child
    for child in running.values():
        child.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
