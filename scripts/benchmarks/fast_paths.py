"""How much slower a command gets when one fast path is turned off."""

import os
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ehs_repro.virtual_gpu import FAST_PATHS_VARIABLE

from .timing import EHS_REPRO, Rows, seconds

_CASES = """eager graph-current graph-masked chunked-prefill prefix-hit late-arrival preemption
layer-ids layer-ids-graph block-reuse runner-v2 last-chunk output-tokens repeated-tokens
abort-queued fp8-cache"""
_COMMANDS = {
    "One case": ["case", "eager"],
    "16 cases": ["run-all", *_CASES.split(), "--jobs", 1],
    "A hunt": ["hunt", "--seed", 1, "--workloads", 288, "--jobs", 1],
    "Two architectures": ["models", "Qwen3NextForCausalLM", "DeepseekV3ForCausalLM", "--jobs", 1],
}
_FAST_PATHS = {
    "One case": "gc ml-dtypes getmodule validators",
    "16 cases": "late-imports dynamo triton-cache logging entry-points",
    "A hunt": "triton-shortcuts triton-direct",
    "Two architectures": "triton-lockstep",
}
_REPEATS = 4


def _slowdown(name: str, command: list[object], cores: list[int], scratch: Path) -> float:
    """Run both at the same time, each on its own core, so that they share the machine's noise."""

    def time_with(slow: str, core: int) -> float:
        pinned = ["taskset", "-c", core, "env", "-C", scratch, f"{FAST_PATHS_VARIABLE}={slow}"]
        return seconds(*pinned, EHS_REPRO, *command, status=(0, 1))

    with ThreadPoolExecutor() as pool:
        fast, slow = pool.map(time_with, ["", name], cores)
    return slow / fast


def measure(scratch: Path) -> Rows:
    yield ["Fast path", "Command", "Slowdown without it"]
    cores = sorted(os.sched_getaffinity(0))[:2]
    for label, names in _FAST_PATHS.items():
        for name in names.split():
            orders = [cores, cores[::-1]] * (_REPEATS // 2)
            ratios = [_slowdown(name, _COMMANDS[label], order, scratch) for order in orders]
            yield [name, label, f"{statistics.median(ratios) - 1:.0%}"]
