"""The default run of an earlier release of the harness, against the time to import vLLM."""

import os
import statistics
import time
from pathlib import Path

from .earlier import EARLIER, Harness, side_by_side
from .timing import Rows, seconds

_REPEATS = 3


def _run_all(harness: Harness, *names: str) -> float:
    started = time.perf_counter()
    harness.report("run-all", *names)
    return time.perf_counter() - started


def measure(scratch: Path) -> Rows:
    os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1")
    yield ["Cases", "The floor", f"At {EARLIER}", "Now"]
    with side_by_side(scratch) as (earlier, this):
        names = [result["case"] for result in earlier.report("run-all")["results"]]
        importing = (this.python, "-c", "from vllm import LLM")
        times = [
            (seconds(*importing), _run_all(earlier, *names), _run_all(this, *names))
            for _ in range(_REPEATS)
        ]
    floor, *runs = map(statistics.median, zip(*times, strict=True))
    taken = [f"{each:.1f} s, {each / floor:.2f} floors" for each in runs]
    yield [str(len(names)), f"{floor:.1f} s", *taken]
