"""Benchmarks of `ehs-repro models`, of cases with several ranks, and of the race checker."""

import statistics
import time
from pathlib import Path

from writing import pages

from .timing import EHS_REPRO, Rows, report, seconds

_TWO_RANK_CASES = ("tensor-ranks", "idle-data-rank", "data-rank-padding")


def measure_models(scratch: Path) -> Rows:
    """Time `ehs-repro models` on every architecture, and rewrite the tables in docs/models.md.

    The same run serves both purposes, because it takes too long to do twice.
    """
    yield ["Measure", "Result"]
    started = time.perf_counter()
    models_report = report("models")
    taken = time.perf_counter() - started
    pages.write_grid(models_report)
    judged = sorted(
        (each for each in models_report["results"] if each["ids"]), key=lambda r: r["seconds"]
    )
    times = [each["seconds"] for each in judged]
    yield [f"All architectures, {len(judged)} of them with a verdict", f"{taken:.0f} s"]
    yield ["One architecture, median", f"{statistics.median(times):.1f} s"]
    for each in judged[-3:]:
        yield [f"One of the three slowest: {each['case']}", f"{each['seconds']:.0f} s"]
    yield [
        "Highest peak memory of one architecture",
        f"{max(each['peak_memory_mb'] for each in judged)} MB",
    ]


def measure_ranks(scratch: Path) -> Rows:
    """Measure the time and memory of cases that run on two or four ranks."""
    yield ["Case", "Time, excluding the vLLM import", "Memory of all its processes"]
    for result in report("run-all", *_TWO_RANK_CASES, "sequence-parallel", "--jobs", 1)["results"]:
        yield [result["case"], f"{result['seconds']:.1f} s", f"{result['peak_memory_mb']} MB"]


def measure_races(scratch: Path) -> Rows:
    """Time `run-all` without and with the race checker."""
    yield ["Without the race checker", "With the race checker", "Ratio"]
    plain, checked = (seconds(EHS_REPRO, "run-all", *flags) for flags in ((), ("--races",)))
    yield [f"{plain:.0f} s", f"{checked:.0f} s", f"{checked / plain:.2f}"]
