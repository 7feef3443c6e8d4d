"""The cases, forked against spawned; the hunt's rate; the quick commands; and scaling."""

import os
import statistics
from pathlib import Path

from ehs_repro import shipped
from ehs_repro.cli.console import progress
from ehs_repro.targets import NEWEST_TESTED, open_target

from .timing import EHS_REPRO, OLD, Rows, report, run, seconds

_ONE_AT_A_TIME = ("--isolation", "spawn", "--jobs", 1)
_SIZES = {"start-up": (1, 1), "small": (20, 200), "large": (200, 200)}


def measure(scratch: Path) -> Rows:
    yield ["Measure", OLD, NEWEST_TESTED]
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    with open_target(OLD, None, progress) as old, open_target(None, None, progress) as newest:
        columns = [_cases(target.python, scratch) for target in (old, newest)]
        for (name, on_old), (_, on_newest) in zip(*columns, strict=True):
            yield [name, on_old, on_newest]
    hunted = report("hunt", "--time", 120, "--out", scratch / "findings")
    yield ["`hunt`, workloads a second", "", f"{hunted['workloads'] / hunted['seconds']:.1f}"]
    (bad := scratch / "bad.toml").write_text("[[requests]]\nprompt_length = 8\n")
    quick = {"`--help`": ["--help"], "`list`": ["list"], "A bad case file": ["case", bad]}
    for name, arguments in quick.items():
        yield [name, "", f"{seconds(EHS_REPRO, *arguments, status=(0, 2), repeats=9):.2f} s"]


def _cases(python: Path, scratch: Path) -> Rows:
    importing = (python, "-c", "from vllm import LLM")
    run(*importing)  # Fills the page cache.
    floor = seconds(*importing, repeats=3)
    yield ["The floor", f"{floor:.1f} s"]
    for name, cases in (("Five core cases", shipped.CORE), ("`run-all`", ())):
        command = (EHS_REPRO, "run-all", *cases, "--python", python, "--expect-known")
        spawned, forked = seconds(*command, *_ONE_AT_A_TIME), seconds(*command)
        yield [f"{name}, a new interpreter each", f"{spawned:.0f} s"]
        ratios = f"{spawned / forked:.1f} times faster, {forked / floor:.1f} floors"
        yield [f"{name}, default", f"{forked:.1f} s: {ratios}"]
    yield from _scaling(python, scratch)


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
