"""Measures how much slower a command gets when one of ehs-repro's fast paths is turned off."""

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
    "`hunt`": ["hunt", "--seed", 1, "--workloads", 288, "--jobs", 1],
    "Two architectures": ["models", "Qwen3NextForCausalLM", "DeepseekV3ForCausalLM", "--jobs", 1],
}
# For each command above, the fast paths whose effect it measures.
_FAST_PATHS = {
    "One case": "gc ml-dtypes getmodule validators",
    "16 cases": "late-imports dynamo triton-cache logging entry-points",
    "`hunt`": "triton-shortcuts triton-direct",
    "Two architectures": "triton-lockstep",
}
_REPEATS = 4


def _slowdown(name: str, command: list[object], cores: list[int], scratch: Path) -> float:
    """Return the command's time with the fast path `name` off, divided by its time with it on.

    The two runs happen at the same time, each on its own core, so that other load on the machine
    affects both equally.
    """

    def time_without(disabled: str, core: int) -> float:
        pinned = ["taskset", "-c", core, "env", "-C", scratch, f"{FAST_PATHS_VARIABLE}={disabled}"]
        return seconds(*pinned, EHS_REPRO, *command, status=(0, 1))

    with ThreadPoolExecutor() as pool:
        fast, slow = pool.map(time_without, ["", name], cores)
    return slow / fast


def measure(scratch: Path) -> Rows:
    """Report the median slowdown for each fast path, swapping the two cores between repeats."""
    yield ["Fast path", "Command", "Slowdown without it"]
    cores = sorted(os.sched_getaffinity(0))[:2]
    for label, names in _FAST_PATHS.items():
        for name in names.split():
            orders = [cores, cores[::-1]] * (_REPEATS // 2)
            ratios = [_slowdown(name, _COMMANDS[label], order, scratch) for order in orders]
            yield [name, label, f"{statistics.median(ratios) - 1:.0%}"]
