"""Generates random engine settings and workloads (lists of requests) for the bug search.

Sizes are biased towards boundaries, such as the end of a block or a full cache. The generator uses
no knowledge of specific bugs.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from random import Random
from typing import Any

from ..cases import Case, Repeated, Request, SharedPrefix
from .coverage import Coverage
from .variety import CYCLE, Option, Variety, with_options

_ENGINES_BEFORE_USING_COVERAGE = 3


@dataclass(frozen=True)
class EngineConfiguration:
    """Engine settings, and the workloads (lists of requests) to run in order on that engine."""

    case: Case
    workloads: list[list[Request]]
    is_required: bool = False
    """Whether all of the workloads must run, even after the search's time is up."""
    seconds_to_start: float = 0
    """The search skips this configuration if fewer than this many seconds remain."""


def engine_configurations(
    seed: int,
    fixed: list[Case] | None = None,
    coverage: Coverage | None = None,
    cycle: tuple[Variety, ...] = CYCLE,
) -> Iterator[EngineConfiguration]:
    """Yield an endless sequence of random engine settings, each with lists of requests to run.

    Each item has its own random generator, derived from `seed` and its position. `cycle` gives the
    kinds of engine to rotate through, and `fixed` gives engines to use instead of random ones. With
    `coverage`, each request list is drawn twice and the one more likely to test something new is
    kept, so earlier results affect only that choice.
    """
    for number in itertools.count():
        random = Random(f"{seed}/{number}")
        variety = cycle[0 if fixed else number % len(cycle)]
        engine = fixed[number % len(fixed)] if fixed else draw_engine(random)
        case, options = variety.draw(random, engine)
        draw = functools.partial(_draw_workload, random, variety, case, options)
        workloads = [draw() for _ in range(variety.workloads)]
        if coverage and number >= _ENGINES_BEFORE_USING_COVERAGE:
            others = [draw() for _ in workloads]
            novelty = functools.partial(coverage.novelty, case)
            workloads = [max(pair, key=novelty) for pair in zip(workloads, others, strict=True)]
        yield EngineConfiguration(case, workloads, seconds_to_start=variety.seconds_to_start)


def _draw_workload(
    random: Random, variety: Variety, case: Case, options: tuple[Option, ...]
) -> list[Request]:
    draw = variety.draw_workload or _small_workload
    requests = with_options(random, case, options, draw(random, case))
    return variety.add_inputs(random, case, requests) if variety.add_inputs else requests


def _small_workload(random: Random, case: Case) -> list[Request]:
    return _EngineSizes(case).draw_workload(random)


def _near(random: Random, boundary: int, low: int, high: int) -> int:
    """Return `boundary` or a neighbouring integer, clamped to the range from `low` to `high`."""
    return min(max(boundary + random.choice((-1, 0, 0, 1)), low), high)


def draw_engine(random: Random) -> Case:
    """Return a case with random, small engine settings and one placeholder request."""
    block = random.choice((16, 16, 16, 32, 64))
    limit = _near(random, random.choice((32, 48, 64, 64, 96, 128, 256)), 8, 512)
    limit += random.randint(0, 1)
    sequences = random.choice((1, 2, 3, 4, 4, 8))
    chunked = random.random() < 0.45
    budgets = (16, 17, 24, 32, 33, 64, 128) if chunked else (limit, limit + 1, 2 * limit, 4 * limit)
    budget = max(random.choice(budgets), 2 * sequences)
    spare_blocks = random.choice((0, 0, 1, 1, 2, 4, 24))
    engine: dict[str, Any] = {
        "block_size": block,
        "num_gpu_blocks_override": math.ceil(limit / block) + 1 + spare_blocks,
        "max_model_len": limit,
        "max_num_batched_tokens": budget,
        "max_num_seqs": sequences,
        "enable_chunked_prefill": chunked,
        "enable_prefix_caching": random.random() < 0.5,
        "async_scheduling": random.random() < 0.5,
    }
    if random.random() < 0.4:
        engine["enforce_eager"] = True
    else:
        sizes = [size for size in (2, 4, 8, 16, 24, 32, 48, 64, 128, 256) if size <= budget]
        chosen = {sizes[-1], *random.sample(sizes, random.randint(0, 3))}
        engine["compilation_config"] = {"cudagraph_capture_sizes": sorted(chosen)}
    return Case(
        layers=random.sample(range(25), random.choice((1, 2, 3, 3, 4, 5))),
        runner=random.choice((None, None, None, None, "v1", "v2")),
        engine=engine,
        requests=[Request(prompt_len=1)],
    )


def repeating_a_block(block: int, number: int) -> list[Request]:
    """Return three requests that test whether the prefix cache confuses two equal token blocks.

    `block` is the block size. Request 2 arrives later than the others. Its first `number` blocks
    are those of request 1, and its next block has the tokens that request 0 has at the same
    positions. Those tokens follow a different prefix, so their hidden states must differ.
    """
    start = number * block
    again = Request(
        prompt_len=start + block + 1,
        arrive_step=8,
        shares_prefix=SharedPrefix(request=1, tokens=start),
        repeats=Repeated(request=0, start=start, tokens=block),
    )
    return [Request(prompt_len=start + block), Request(prompt_len=start), again]


class _EngineSizes:
    """An engine's length, block and cache sizes, for generating requests at those limits."""

    def __init__(self, case: Case) -> None:
        engine: dict[str, Any] = case.engine
        self.limit = limit = case.max_model_len
        self.block: int = engine["block_size"]
        self.usable_blocks: int = engine["num_gpu_blocks_override"] - 1
        graphs = engine.get("compilation_config", {}).get("cudagraph_capture_sizes", [])
        boundaries = [1, limit - 1, limit - 2, engine["max_num_batched_tokens"], *graphs]
        boundaries += range(self.block, limit + 1, self.block)
        self.boundaries: list[int] = [each for each in boundaries if each <= limit]
        """Prompt lengths at which behaviour changes: block ends, graph sizes and token limits."""

    def draw_workload(self, random: Random) -> list[Request]:
        if (share := random.random()) < 0.15:
            return self._fill_the_cache(random)
        if share < 0.22 and self.limit > 2 * self.block + 1:
            return repeating_a_block(
                self.block, random.randint(1, (self.limit - 2) // self.block - 1)
            )
        requests: list[Request] = []
        staggered = random.random() < 0.5
        for _ in range(random.choice((1, 1, 2, 2, 2, 3, 3, 3, 4, 8))):
            arrival = requests[-1].arrive_step + random.choice((0, 1, 2, 5)) if requests else 0
            requests.append(self._draw_request(random, requests, arrival * staggered))
        return requests

    def _fill_the_cache(self, random: Random) -> list[Request]:
        """Return up to eight simultaneous requests that try to occupy every usable block."""
        requests: list[Request] = []
        left, most = self.usable_blocks, max((self.limit - 1) // self.block, 1)
        while left and len(requests) < 8:
            blocks = min(left, random.choice((most, most, random.randint(1, most))))
            left -= blocks
            length = blocks * self.block - random.choice((0, 0, 0, 1, 3))
            requests.append(
                Request(prompt_len=min(length, self.limit - 1), max_tokens=random.choice((1, 1, 3)))
            )
        return requests

    def _draw_request(self, random: Random, earlier: list[Request], arrival: int) -> Request:
        length = _near(random, random.choice(self.boundaries), 1, self.limit - 1)
        if random.random() < 0.3:
            length = random.randint(1, self.limit - 1)
        shared = None
        if earlier and random.random() < 0.3:
            source = random.randrange(len(earlier))
            if random.random() < 0.5:
                length = earlier[source].prompt_len
            common = min(length, earlier[source].prompt_len)
            tokens = _near(random, random.choice((common, common, self.block)), 1, common)
            shared = SharedPrefix(request=source, tokens=tokens)
        return Request(
            prompt_len=length,
            max_tokens=random.choice((1, 1, 1, 1, 1, 2, 2, 3, 4, 8)),
            arrive_step=arrival,
            abort_step=arrival + random.randint(0, 3) if random.random() < 0.1 else None,
            shares_prefix=shared,
            include_output_tokens=random.random() < 0.3,
        )
