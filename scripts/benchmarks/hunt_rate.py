"""The hunt's rate on the stamped model, against the time that importing vLLM takes."""

import itertools
import os
import sys
from pathlib import Path

from ehs_repro.commands.hunt.generate import rounds

from .timing import Rows, report, seconds

_ENGINES, _WORKLOADS, _SEEDS = 3, 144, 4


def _finds_nothing(seed: int) -> bool:
    """An open bug in chunks would be shrunk, and the newest release refuses runner V1."""
    cases = (each.case for each in itertools.islice(rounds(seed), _ENGINES))
    return not any(case.runner == "v1" or case.engine["enable_chunked_prefill"] for case in cases)


def measure(scratch: Path) -> Rows:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    floor = seconds(sys.executable, "-c", "from vllm import LLM", repeats=3)
    seeds = itertools.islice(filter(_finds_nothing, itertools.count()), _SEEDS)
    options = ("--workloads", _WORKLOADS, "--out", scratch / "findings")
    rate = (
        _SEEDS * _WORKLOADS / sum(report("hunt", "--seed", s, *options)["seconds"] for s in seeds)
    )
    yield ["Workloads a second", "In the time of one floor"]
    yield [f"{rate:.1f}", f"{rate * floor:.0f}"]
