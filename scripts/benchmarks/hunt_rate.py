"""The hunt's rate on the stamped model, turn about with the first released harness."""

import itertools
import json
import sys
from pathlib import Path

from ehs_repro.catalog import shipped
from ehs_repro.commands.hunt.generate import rounds

from .timing import ROOT, Rows, run

_EARLIER = "011f34f"
_ENGINES, _WORKLOADS, _SEEDS = 3, 144, 4
_HELPER_THAT_IT_LACKS = """
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as module
from ehs_repro.worker import planting
planting.connector = lambda: module.ExampleHiddenStatesConnector
"""


def _is_drawn_alike(seed: int) -> bool:
    """After an engine that the newest release refuses, the two go on to different kinds."""
    return all(each.case.runner != "v1" for each in itertools.islice(rounds(seed), _ENGINES))


def _seconds(source: Path, seed: int, scratch: Path) -> float:
    """With the open bug fixed, so that neither spends time on shrinking."""
    (helper := scratch / "helper.py").write_text(_HELPER_THAT_IT_LACKS)
    fix = ("--patch", helper, "--patch", shipped.patch_files()["save-computed-only"])
    command = ("env", "-C", source, sys.executable, "-m", "ehs_repro", "hunt", *fix)
    limits = ("--seed", seed, "--workloads", _WORKLOADS, "--out", scratch / "findings")
    return json.loads(run(*command, *limits, "--json", "-"))["seconds"]


def measure(scratch: Path) -> Rows:
    run("git", "clone", ROOT, earlier := scratch / "earlier")
    run("git", "-C", earlier, "checkout", _EARLIER)
    seeds = itertools.islice(filter(_is_drawn_alike, itertools.count()), _SEEDS)
    times = [[_seconds(source, seed, scratch) for source in (earlier, ROOT)] for seed in seeds]
    then, now = (_SEEDS * _WORKLOADS / sum(each) for each in zip(*times, strict=True))
    yield [f"Workloads a second at {_EARLIER}", "Now", "Ratio"]
    yield [f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}"]
