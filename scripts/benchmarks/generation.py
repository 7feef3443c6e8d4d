"""Measures the CPU time and memory that vLLM needs to run a real model on the virtual GPU."""

import json
from pathlib import Path

from .timing import EHS_REPRO, Rows, run

_SCRIPT = Path(__file__).with_name("generate.py")


def measure(scratch: Path) -> Rows:
    """Compare vLLM's CPU time with that of Transformers, without and with CUDA graphs."""
    yield ["Mode", "vLLM", "Transformers", "Ratio", "Same tokens", "Peak memory"]
    for mode in ("eager", "graphs"):
        run(EHS_REPRO, "exec", "--", _SCRIPT, mode, scratch / "measured.json")
        measured = json.loads((scratch / "measured.json").read_text())
        vllm_seconds, transformers_seconds = measured["vllm"], measured["transformers"]
        same = "yes" if measured["same"] else "NO"
        yield [
            mode,
            f"{vllm_seconds:.2f} s",
            f"{transformers_seconds:.2f} s",
            f"{vllm_seconds / transformers_seconds:.1f}",
            same,
            f"{measured['gigabytes']:.1f} GB",
        ]
