"""A real model on the virtual GPU: its speed against Transformers, and the memory of its graphs."""

import json
from pathlib import Path

from .timing import EHS_REPRO, Rows, run

_SCRIPT = Path(__file__).with_name("generate.py")


def measure(scratch: Path) -> Rows:
    yield ["Mode", "vLLM", "Transformers", "Ratio", "Same tokens", "Peak resident"]
    for mode in ("eager", "graphs"):
        run(EHS_REPRO, "exec", "--", _SCRIPT, mode, scratch / "measured.json")
        seen = json.loads((scratch / "measured.json").read_text())
        ours, theirs = seen["vllm"], seen["transformers"]
        same = "yes" if seen["same"] else "NO"
        yield [
            mode,
            f"{ours:.2f} s",
            f"{theirs:.2f} s",
            f"{ours / theirs:.1f}",
            same,
            f"{seen['gigabytes']:.1f} GB",
        ]
