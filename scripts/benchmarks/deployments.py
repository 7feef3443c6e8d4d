"""Architectures, ranks and the race checker."""

import statistics
import time
from pathlib import Path

from writing import pages

from .timing import EHS_REPRO, Rows, report, seconds

_TWO_RANKS = ("tensor-ranks", "idle-data-rank", "data-rank-padding")


def measure_models(scratch: Path) -> Rows:
    yield ["Measure", "Result"]
    started = time.perf_counter()
    swept = report("models")
    taken = time.perf_counter() - started
    pages.write_grid(swept)  # The sweep is too long to run twice.
    judged = sorted((each for each in swept["results"] if each["ids"]), key=lambda r: r["seconds"])
    times = [each["seconds"] for each in judged]
    yield [f"The whole sweep, with {len(judged)} verdicts", f"{taken:.0f} s"]
    yield ["One architecture in the sweep, median", f"{statistics.median(times):.1f} s"]
    for each in judged[-3:]:
        yield [f"Among the slowest, {each['case']}", f"{each['seconds']:.0f} s"]
    yield ["The largest child", f"{max(each['peak_memory_mb'] for each in judged)} MB"]


def measure_ranks(scratch: Path) -> Rows:
    yield ["Case", "After the import", "All its processes"]
    for result in report("run-all", *_TWO_RANKS, "sequence-parallel", "--jobs", 1)["results"]:
        yield [result["case"], f"{result['seconds']:.1f} s", f"{result['peak_memory_mb']} MB"]


def measure_races(scratch: Path) -> Rows:
    yield ["run-all", "With --races", "Ratio"]
    plain, checked = (seconds(EHS_REPRO, "run-all", *flags) for flags in ((), ("--races",)))
    yield [f"{plain:.0f} s", f"{checked:.0f} s", f"{checked / plain:.2f}"]
