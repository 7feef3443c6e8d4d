"""Our shrinker against Hypothesis's: the same failing workload, and a fresh engine for each try."""

import functools
import statistics
from collections.abc import Callable
from pathlib import Path
from random import Random

from hypothesis import HealthCheck, Phase, find, settings
from hypothesis import strategies as st

from ehs_repro.cases import Request, SharedPrefix
from ehs_repro.catalog import records
from ehs_repro.catalog.loading import load_case
from ehs_repro.identity import root_findings, shows
from ehs_repro.options import RunOptions, TargetOptions
from ehs_repro.runner.warm_engine import WarmEngine
from ehs_repro.search.minimise import Requests, shrink_requests
from ehs_repro.session import Session

from .timing import OLD, Rows

_SEEDS = range(3)
_BUGS = ("graph-current", "prefix-hit", "late-arrival")
_LONGEST = 64
_SETTINGS = settings(
    max_examples=5000,
    deadline=None,
    database=None,
    phases=[Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
)


@st.composite
def _workloads(draw: st.DrawFn) -> Requests:
    sizes = st.tuples(
        st.integers(1, _LONGEST), st.integers(1, 8), st.integers(0, 5), st.integers(0, _LONGEST)
    )
    requests: Requests = []
    for length, count, delay, shared in draw(st.lists(sizes, min_size=1, max_size=8)):
        request = Request(prompt_len=length, max_tokens=count)
        if requests:
            request.arrive_step = requests[-1].arrive_step + delay
            if tokens := min(shared, length, requests[-1].prompt_len):
                request.shares_prefix = SharedPrefix(request=len(requests) - 1, tokens=tokens)
        requests.append(request)
    return requests


def _shows(name: str, warm: WarmEngine, requests: Requests) -> bool:
    if any(request.prompt_len > _LONGEST for request in requests):
        return False
    bug, result = records.bug(load_case(name).case.bugs[0].name), warm.run(requests, fresh=True)
    return any(shows(finding, result, bug, OLD) for finding in root_findings(result))


def _compare(shows_it: Callable[[Requests], bool], seed: int) -> list[tuple[int, int, int]]:
    """For Hypothesis and for ours: the tries after the first failure, and what is left."""
    tried: dict[str, bool] = {}
    first: Requests = []

    def fails(requests: Requests) -> bool:
        if (key := repr(requests)) not in tried:  # Neither pays twice for one workload.
            tried[key] = shows_it(requests)
        if tried[key] and not first:
            first.extend(requests)
            tried.clear()
            tried[key] = True
        return tried[key]

    outcomes = []
    for shrink in (
        lambda: find(_workloads(), fails, settings=_SETTINGS, random=Random(seed)),
        lambda: shrink_requests(first, fails, lambda: False),
    ):
        left = shrink()
        outcomes.append((len(tried), len(left), sum(r.prompt_len + r.max_tokens for r in left)))
        tried.clear()
    return outcomes


def measure(scratch: Path) -> Rows:
    yield ["Bug", "Hypothesis: tries", "requests", "tokens", "Ours: tries", "requests", "tokens"]
    session = Session(RunOptions(work_dir=scratch))
    with session.workers(TargetOptions(OLD)) as workers:
        for name in _BUGS:
            with WarmEngine(workers, session.job(workers, name, load_case(name).case), 60) as warm:
                shows_it = functools.partial(_shows, name, warm)
                by_seed = [sum(_compare(shows_it, seed), ()) for seed in _SEEDS]
            medians = map(statistics.median, zip(*by_seed, strict=True))
            yield [f"`{name}`", *map(str, medians)]
