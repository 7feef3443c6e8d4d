"""A default `check` of a large server, with each fault that needs size or age."""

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
_SERVE = ("--max-model-len", 8192, "--max-num-seqs", 256)


def measure(scratch: Path) -> Rows:
    """FAULTS in the environment chooses some of them, by name."""
    yield ["Fault", "Answer", "Seconds", "First finding"]
    for fault in os.environ.get("FAULTS", "").split() or _FAULTS:
        patch = () if fault == "none" else ("--patch", size_fault(fault, scratch))
        started = time.monotonic()
        ran = report("check", *patch, "--out", scratch / "findings", "--", *_SERVE)
        found = [each["message"] for each in ran["findings"] if not each["warning"]]
        yield [fault, ran["answer"], f"{time.monotonic() - started:.0f}", next(iter(found), "")]
