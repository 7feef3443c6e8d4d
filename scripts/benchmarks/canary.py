"""Benchmarks of `ehs-repro canary`: its false alarms, and its detection of a rare fault."""

import os
import sys
import time
from pathlib import Path

from .timing import ROOT, Rows, report

sys.path.append(str(ROOT))
from tests.helpers import SCRIPTS
from tests.servers import SMALL_MODEL, save_scaled_down_model, serving

_ROUNDS, _RUNS = 200, 20
_SIZE_FLAGS = ("--max-model-len", 512, "--kv-cache-memory-bytes", 64 << 20, "--max-num-seqs", 16)
_SIZE_FLAGS += ("--block-size", 16)
_NOISY = ("--patch", SCRIPTS / "gpu_noise.py")
_SCALED_DOWN = {
    "moe": "Qwen3MoeForCausalLM",
    "mla": "DeepseekV3ForCausalLM",
    "hybrid": "Qwen3_5ForCausalLM",
}
# Hybrid models get only one recurrent head, because each costs as much as the rest of the model.
_ONE_RECURRENT_HEAD = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", *["full_attention"] * 3],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}


def save_model(name: str, folder: Path) -> list[object]:
    """Save a scaled-down model of architecture `name`, and return its `vllm serve` arguments."""
    from transformers import Qwen3_5TextConfig, Qwen3NextConfig

    folder.mkdir(parents=True)
    hybrids = {"Qwen3_5ForCausalLM": Qwen3_5TextConfig, "Qwen3NextForCausalLM": Qwen3NextConfig}
    if name in hybrids:
        config = hybrids[name](architectures=[name], **_ONE_RECURRENT_HEAD)
        config.to_json_file(name := str(folder / "whole.json"))
    return save_scaled_down_model(name, folder)


def _servers(scratch: Path) -> dict[str, tuple[list[int], list[object], tuple[object, ...]]]:
    """Return each healthy server's layer ids, `vllm serve` arguments and `exec` options, by name.

    A "-noisy" server has a patch that imitates a real GPU's run-to-run numerical noise.
    """
    graphs = ("--compilation-config", '{"cudagraph_capture_sizes": [2, 8, 32, 48]}')
    servers = {
        "smollm2-eager": ([2, 15, 27, 30], [SMALL_MODEL, "--enforce-eager"], ()),
        "smollm2-graphs": ([2, 15, 27, 30], [SMALL_MODEL, *graphs], ()),
    }
    for name, architecture in _SCALED_DOWN.items():
        flags = [*save_model(architecture, scratch / f"{name}-model"), "--enforce-eager"]
        gpu = ("--card", "h100") if name == "mla" else ()
        servers[name] = ([1, 2, 4], flags, gpu)
        servers[f"{name}-noisy"] = ([1, 2, 4], flags, (*gpu, *_NOISY))
    return servers


def measure_rare_fault(scratch: Path) -> Rows:
    """Count the default `canary` runs that detect a fault in one random file out of 20.

    The server also imitates a real GPU's numerical noise.
    """
    yield [
        "Runs",
        "Runs that detected the fault",
        "Files compared per run",
        "Smallest detectable fault rate",
    ]
    ids, flags, options = _servers(scratch)["moe-noisy"]
    options += ("--patch", SCRIPTS / "rare_foreign_file.py")
    with serving(scratch / "server", ids, *flags, *_SIZE_FLAGS, options=options) as served:
        runs = [report("canary", served.url, status=(0, 1, 3)) for _ in range(_RUNS)]
    failed = sum(any(each["verdict"] == "fail" for each in run["results"]) for run in runs)
    fewest = min(runs, key=lambda run: run["files_compared"])
    rate = fewest["smallest_detectable_fault_rate"]
    yield [str(_RUNS), str(failed), f"at least {fewest['files_compared']}", f"{rate:.1%}"]


def measure(scratch: Path) -> Rows:
    """Run many `canary` rounds against healthy servers, where every alarm is a false alarm.

    To run only some servers, list their names in the environment variable SERVERS.
    """
    yield [
        "Server",
        "Rounds",
        "False alarms",
        "Largest noise",
        "Requests per round",
        "Seconds per round",
    ]
    servers = _servers(scratch)
    for name in os.environ.get("SERVERS", "").split() or servers:
        ids, flags, options = servers[name]
        with serving(scratch / name, ids, *flags, *_SIZE_FLAGS, options=options) as served:
            started = time.monotonic()
            summary = report("canary", served.url, "--rounds", _ROUNDS, status=(0, 1, 3))
            seconds = time.monotonic() - started
        alarms = [each for each in summary["results"] if each["verdict"] in ("fail", "error")]
        yield [
            name,
            str(summary["rounds"]),
            "; ".join(f"{each['case']}: {each['reason']}" for each in alarms) or "none",
            f"{max(summary['noise']):.2g}",
            f"{summary['requests'] / summary['rounds']:.0f}",
            f"{seconds / summary['rounds']:.1f}",
        ]
