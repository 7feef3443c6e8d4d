"""The hunt's rate on the stamped model, turn about with the first released harness."""

import itertools
import json
import sys
from pathlib import Path

from ehs_repro.commands.hunt.generate import rounds

from .timing import ROOT, Rows, run

_EARLIER = "011f34f"
_ENGINES, _WORKLOADS, _SEEDS = 3, 144, 4


def _is_comparable(seed: int) -> bool:
    """Both draw the same engines until one is refused. An open bug in chunks would be shrunk."""
    cases = (each.case for each in itertools.islice(rounds(seed), _ENGINES))
    return not any(case.runner == "v1" or case.engine["enable_chunked_prefill"] for case in cases)


def _seconds(source: Path, seed: int, scratch: Path) -> float:
    command = ("env", "-C", source, sys.executable, "-m", "ehs_repro", "hunt")
    limits = ("--seed", seed, "--workloads", _WORKLOADS, "--out", scratch / "findings")
    return json.loads(run(*command, *limits, "--json", "-"))["seconds"]


def measure(scratch: Path) -> Rows:
    run("git", "clone", ROOT, earlier := scratch / "earlier")
    run("git", "-C", earlier, "checkout", _EARLIER)
    seeds = itertools.islice(filter(_is_comparable, itertools.count()), _SEEDS)
    times = [[_seconds(source, seed, scratch) for source in (earlier, ROOT)] for seed in seeds]
    then, now = (_SEEDS * _WORKLOADS / sum(each) for each in zip(*times, strict=True))
    yield [f"Workloads a second at {_EARLIER}", "Now", "Ratio"]
    yield [f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}"]
