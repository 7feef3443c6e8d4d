"""Runs the tests that are marked `sweep`, which take too long for scripts/test."""

import subprocess
import sys
import time
from pathlib import Path

from .timing import ROOT, Rows


def measure(scratch: Path) -> Rows:
    """Run the marked tests on two cores, and exit with pytest's status if any of them fails."""
    pytest = [sys.executable, "-m", "pytest", "--numprocesses", "2", "--dist", "worksteal"]
    started = time.perf_counter()
    if status := subprocess.run([*pytest, "-m", "sweep"], cwd=ROOT, stdout=sys.stderr).returncode:
        raise SystemExit(status)
    yield ["Tests", "Seconds"]
    yield ["All passed", f"{time.perf_counter() - started:.0f}"]
