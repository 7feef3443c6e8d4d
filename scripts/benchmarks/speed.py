"""Benchmarks of `run-all`, of the commands that start no vLLM, and of how a case's cost scales."""

import os
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ehs_repro.catalog import shipped
from ehs_repro.installations import NEWEST_TESTED, open_installation
from ehs_repro.reports.console import progress

from .timing import EHS_REPRO, OLD, Rows, report, seconds

# The number of requests, and the tokens in each prompt, for the cases that measure scaling.
_SIZES = {"start-up": (1, 1), "small": (20, 200), "large": (200, 200)}


@contextmanager
def _releases() -> Iterator[tuple[list[Path], list[float]]]:
    """Yield the interpreters of the old and the newest vLLM, and the import time of each.

    The import time is the seconds that `from vllm import LLM` takes. It is the baseline that makes
    timings from different machines comparable.
    """
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    with (
        open_installation(OLD, None, progress) as old,
        open_installation(None, None, progress) as newest,
    ):
        pythons = [old.python, newest.python]
        yield pythons, [seconds(p, "-c", "from vllm import LLM", repeats=3) for p in pythons]


def _import_rows(import_times: list[float]) -> Rows:
    yield ["Measure", OLD, NEWEST_TESTED]
    yield ["Import time", *(f"{import_time:.1f} s" for import_time in import_times)]


def _core_case_rows(pythons: list[Path], import_times: list[float]) -> Rows:
    """Yield the heading, the import times, and the times of the five cases in `shipped.CORE`.

    The cases run once in new interpreters and once in forked processes, and must give the same
    results both ways.
    """
    yield from _import_rows(import_times)
    spawned = [_run_all(python, *shipped.CORE, "--isolation", "spawn") for python in pythons]
    yield ["Five core cases, each in a new interpreter", *(f"{slow:.0f} s" for slow, _ in spawned)]
    row = ["Five core cases, forked"]
    for python, (_, outcomes) in zip(pythons, spawned, strict=True):
        fast, forked = _run_all(python, *shipped.CORE)
        row.append(f"{fast:.0f} s" + (", BUT THE RESULTS DIFFER" if forked != outcomes else ""))
    yield row


def measure_core(scratch: Path) -> Rows:
    """Time only the five core cases, which is the first part of the `speed` benchmark."""
    with _releases() as (pythons, import_times):
        yield from _core_case_rows(pythons, import_times)


def _gate_rows(pythons: list[Path], import_times: list[float]) -> Rows:
    """Yield the time of `run-all`, without and with its slow cases, for each interpreter."""
    for options in ([], ["--slow"]):
        row = [f"`{' '.join(['run-all', *options])}`"]
        for python, import_time in zip(pythons, import_times, strict=True):
            taken = _run_all(python, *options)[0]
            row.append(f"{taken:.0f} s, {taken / import_time:.1f} times the import time")
        yield row


def measure_gate(scratch: Path) -> Rows:
    """Time only the import and `run-all`, which are part of the `speed` benchmark."""
    with _releases() as (pythons, import_times):
        yield from _import_rows(import_times)
        yield from _gate_rows(pythons, import_times)


def measure(scratch: Path) -> Rows:
    """Time the core cases, all of `run-all`, larger cases, and the commands that start no vLLM."""
    with _releases() as (pythons, import_times):
        yield from _core_case_rows(pythons, import_times)
        yield from _gate_rows(pythons, import_times)
        columns = [_scaling_rows(python, scratch) for python in pythons]
        for (name, on_old), (_, on_newest) in zip(*columns, strict=True):
            yield [name, on_old, on_newest]
    (bad := scratch / "bad.toml").write_text("[[requests]]\nprompt_length = 8\n")
    quick = {
        "`--help`": ["--help"],
        "`list`": ["list"],
        "Rejecting an invalid case file": ["case", bad],
    }
    for name, arguments in quick.items():
        yield [name, "", f"{seconds(EHS_REPRO, *arguments, status=(0, 2), repeats=9):.2f} s"]


def _run_all(python: Path, *arguments: object) -> tuple[float, list[tuple[object, ...]]]:
    """Return the seconds that `run-all` takes, and each case's verdict, error and findings."""
    started = time.perf_counter()
    results = report("run-all", "--python", python, *arguments)["results"]
    outcomes = [(r["verdict"], r["max_abs_diff"], r["findings"]) for r in results]
    return time.perf_counter() - started, outcomes


def _scaling_rows(python: Path, scratch: Path) -> Rows:
    """Yield the core cases' peak memory, and how time and memory grow from 20 to 200 requests.

    The cost of a one-token case is subtracted from both sizes, to exclude the engine's start-up.
    """
    files = []
    for repeat in range(3):
        for size, (requests, tokens) in _SIZES.items():
            files.append(scratch / f"{size}.{repeat}.toml")
            engine = "[engine]\nenforce_eager = true\nmax_model_len = 256\n"
            files[-1].write_text(engine + f"[[requests]]\nprompt_len = {tokens}\n" * requests)
    results = report("run-all", *shipped.CORE, *files, "--python", python, "--jobs", 1)["results"]
    peak = max(result["peak_memory_mb"] for result in results if result["case"] in shipped.CORE)
    yield ["Highest peak memory of a core case", f"{peak} MB"]
    for name, key in (("time", "seconds"), ("memory", "peak_memory_mb")):
        start_up, small, large = (
            statistics.median(r[key] for r in results if r["case"].startswith(f"{size}."))
            for size in _SIZES
        )
        growth = (large - start_up) / max(small - start_up, 0.01)
        yield [f"Ten times the requests: {name}", f"{growth:.1f} times"]
