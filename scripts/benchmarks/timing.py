"""Runs commands, and times them."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

OLD = "0.22.0"
ROOT = Path(__file__).parents[2]
EHS_REPRO = Path(sys.executable).with_name("ehs-repro")

Rows = Iterator[list[str]]
"""The heading, then the rows."""


def run(*command: object, status: tuple[int, ...] = (0,)) -> str:
    finished = subprocess.run([*map(str, command)], capture_output=True, text=True)
    if finished.returncode not in status:
        sys.exit(f"{command} exited with {finished.returncode}:\n{finished.stderr}")
    return finished.stdout


def seconds(*command: object, status: tuple[int, ...] = (0,), repeats: int = 1) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        run(*command, status=status)
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def report(command: str, *arguments: object, status: tuple[int, ...] = (0, 1)) -> Any:
    return json.loads(run(EHS_REPRO, command, "--json", "-", *arguments, status=status))
