"""The cases, forked against spawned; the quick commands; and scaling."""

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

_SIZES = {"start-up": (1, 1), "small": (20, 200), "large": (200, 200)}


@contextmanager
def _releases() -> Iterator[tuple[list[Path], list[float]]]:
    """Each one's interpreter, and its floor."""
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    with (
        open_installation(OLD, None, progress) as old,
        open_installation(None, None, progress) as newest,
    ):
        pythons = [old.python, newest.python]
        yield pythons, [seconds(p, "-c", "from vllm import LLM", repeats=3) for p in pythons]


def _core(pythons: list[Path], floors: list[float]) -> Rows:
    yield ["Measure", OLD, NEWEST_TESTED]
    yield ["The floor", *(f"{floor:.1f} s" for floor in floors)]
    spawned = [_run_all(python, *shipped.CORE, "--isolation", "spawn") for python in pythons]
    yield ["Five core cases, a new interpreter each", *(f"{slow:.0f} s" for slow, _ in spawned)]
    row = ["Five core cases, forked"]
    for python, (_, outcomes) in zip(pythons, spawned, strict=True):
        fast, forked = _run_all(python, *shipped.CORE)
        row.append(f"{fast:.0f} s" + (", BUT WITH OTHER RESULTS" if forked != outcomes else ""))
    yield row


def measure_core(scratch: Path) -> Rows:
    with _releases() as (pythons, floors):
        yield from _core(pythons, floors)


def measure(scratch: Path) -> Rows:
    with _releases() as (pythons, floors):
        yield from _core(pythons, floors)
        whole = [(_run_all(p)[0], floor) for p, floor in zip(pythons, floors, strict=True)]
        yield [
            "`run-all`",
            *(f"{taken:.0f} s, {taken / floor:.1f} floors" for taken, floor in whole),
        ]
        columns = [_scaling(python, scratch) for python in pythons]
        for (name, on_old), (_, on_newest) in zip(*columns, strict=True):
            yield [name, on_old, on_newest]
    (bad := scratch / "bad.toml").write_text("[[requests]]\nprompt_length = 8\n")
    quick = {"`--help`": ["--help"], "`list`": ["list"], "A bad case file": ["case", bad]}
    for name, arguments in quick.items():
        yield [name, "", f"{seconds(EHS_REPRO, *arguments, status=(0, 2), repeats=9):.2f} s"]


def _run_all(python: Path, *arguments: object) -> tuple[float, list[tuple[object, ...]]]:
    started = time.perf_counter()
    results = report("run-all", "--python", python, *arguments)["results"]
    outcomes = [(r["verdict"], r["max_abs_diff"], r["findings"]) for r in results]
    return time.perf_counter() - started, outcomes


def _scaling(python: Path, scratch: Path) -> Rows:
    files = []
    for repeat in range(3):
        for size, (requests, tokens) in _SIZES.items():
            files.append(scratch / f"{size}.{repeat}.toml")
            engine = "[engine]\nenforce_eager = true\nmax_model_len = 256\n"
            files[-1].write_text(engine + f"[[requests]]\nprompt_len = {tokens}\n" * requests)
    results = report("run-all", *shipped.CORE, *files, "--python", python, "--jobs", 1)["results"]
    peak = max(result["peak_memory_mb"] for result in results if result["case"] in shipped.CORE)
    yield ["Largest core child", f"{peak} MB"]
    for name, key in (("time", "seconds"), ("memory", "peak_memory_mb")):
        start_up, small, large = (
            statistics.median(r[key] for r in results if r["case"].startswith(f"{size}."))
            for size in _SIZES
        )
        growth = (large - start_up) / max(small - start_up, 0.01)
        yield [f"Ten times the size: {name}", f"{growth:.1f} times"]
