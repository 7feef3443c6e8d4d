"""Helpers with which the benchmarks run and time commands."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OLD = "0.22.0"
"""An old vLLM release with known bugs, which benchmarks use as well as the newest release."""

ROOT = Path(__file__).parents[2]
EHS_REPRO = Path(sys.executable).with_name("ehs-repro")

Rows = Iterator[list[str]]
"""The rows of a benchmark's table. The first row is the heading."""


def run(*command: object, status: tuple[int, ...] = (0,)) -> str:
    """Run a command and return its stdout. Exit if its exit status is not one of `status`."""
    finished = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if finished.returncode not in status:
        sys.exit(f"{command} exited with status {finished.returncode}:\n{finished.stderr}")
    return finished.stdout


def seconds(*command: object, status: tuple[int, ...] = (0,), repeats: int = 1) -> float:
    """Run a command `repeats` times, and return the median wall-clock time in seconds."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run(*command, status=status)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def report(command: str, *arguments: object, status: tuple[int, ...] = (0, 1)) -> Any:
    """Run an ehs-repro subcommand with `--json -`, and return the parsed JSON report."""
    return json.loads(run(EHS_REPRO, command, "--json", "-", *arguments, status=status))
