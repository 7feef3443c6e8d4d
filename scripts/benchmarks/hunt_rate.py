"""The hunt's rate on the stamped model, turn about with an earlier release of the harness."""

import itertools
from pathlib import Path

from ehs_repro.search.generate import rounds

from .earlier import EARLIER, side_by_side
from .timing import Rows

_ENGINES, _WORKLOADS, _SEEDS = 3, 144, 10


def _finds_nothing(seed: int) -> bool:
    """An open bug in chunks would be shrunk, and newer releases refuse runner V1."""
    cases = (each.case for each in itertools.islice(rounds(seed), _ENGINES))
    return not any(case.runner == "v1" or case.engine["enable_chunked_prefill"] for case in cases)


def measure(scratch: Path) -> Rows:
    """Both draw the same first engines and workloads from a seed."""
    yield [f"Workloads a second at {EARLIER}", "Now", "Ratio"]
    seeds = itertools.islice(filter(_finds_nothing, itertools.count()), _SEEDS)
    options = ("--workloads", _WORKLOADS, "--out", scratch / "findings")
    with side_by_side(scratch) as harnesses:
        times = [
            [each.report("hunt", "--seed", seed, *options)["seconds"] for each in harnesses]
            for seed in seeds
        ]
    then, now = (_SEEDS * _WORKLOADS / sum(each) for each in zip(*times, strict=True))
    yield [f"{then:.1f}", f"{now:.1f}", f"{now / then:.2f}"]
