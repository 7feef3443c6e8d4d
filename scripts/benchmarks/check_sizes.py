"""Runs `ehs-repro check` with injected faults that need a large or long-running server."""

import os
import sys
import time
from pathlib import Path

from .timing import ROOT, Rows, report

sys.path.append(str(ROOT))
from tests.helpers import size_fault

_FAULTS = (
    *("none", "long_prompt", "many_sequences", "high_block", "high_slot", "request_2000"),
    *("descriptor_leak", "tensor_leak", "memory_leak"),
)
_SERVE_FLAGS = ("--max-model-len", 8192, "--max-num-seqs", 256, "--block-size", 16)


def measure(scratch: Path) -> Rows:
    """Report the answer and the time of `check` on an L40S, with no fault and with each fault.

    To run only some faults, list their names in the environment variable FAULTS.
    """
    yield ["Fault", "Answer", "Seconds", "First finding"]
    for fault in os.environ.get("FAULTS", "").split() or _FAULTS:
        patch = () if fault == "none" else ("--patch", size_fault(fault, scratch))
        started = time.monotonic()
        options = (*patch, "--card", "l40s", "--out", scratch / "findings")
        checked = report("check", *options, "--", *_SERVE_FLAGS)
        found = [each["message"] for each in checked["findings"] if not each["warning"]]
        yield [fault, checked["answer"], f"{time.monotonic() - started:.0f}", next(iter(found), "")]
