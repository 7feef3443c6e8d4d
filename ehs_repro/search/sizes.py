"""Generates engine settings and requests as large as those of a production server."""

import math
from random import Random
from typing import Any

from ..cases import MAX_MODEL_LEN, MAX_SEQUENCES, Case, Request

# More blocks than a 16-bit integer can index.
_BLOCKS = 70_000
_CACHE_BYTES = 3 << 30
"""The limit on the cache's size. Only the blocks that are written use real memory."""
_STEPS_TO_FINISH = 2


def with_a_large_cache(case: Case, engine: dict[str, Any]) -> Case:
    """Return the case with these engine settings and a KV cache of up to 70,000 blocks or 3 GiB.

    The free blocks are shuffled, as after long use.
    """
    blocks = min(_BLOCKS, _CACHE_BYTES // (engine["block_size"] * case.slot_bytes))
    return case.changed(engine=engine | {"num_gpu_blocks_override": blocks}, used_cache=True)


def one_at_a_time(case: Case, requests: list[Request]) -> list[Request]:
    """Delay each request until the previous one has finished, so that each is batched alone."""
    engine: dict[str, Any] = case.engine
    chunk = engine.get("long_prefill_token_threshold") or engine["max_num_batched_tokens"]
    spaced, step = [], 0
    for request in requests:
        spaced.append(request.changed(arrive_step=step))
        step += math.ceil(request.prompt_len / chunk) + request.max_tokens - 1 + _STEPS_TO_FINISH
    return spaced


def many_short_requests(case: Case, count: int, max_tokens: int) -> list[Request]:
    """Return `count` very short requests, so that as many as possible run in the same step."""
    longest = case.max_model_len - 1
    return [
        Request(prompt_len=min(2 + at % 3, longest), max_tokens=max_tokens) for at in range(count)
    ]


def _near_a_power_of_two(random: Random, least: int, most: int) -> int:
    power = 2 ** random.randint(least.bit_length() - 1, most.bit_length() - 1)
    return min(power + random.choice((-1, 0, 1)), most)


def large_engine(random: Random, case: Case) -> Case:
    """Return the case with large random length and batch limits, each close to a power of two.

    The case also gets a large KV cache, and new random capture sizes if it uses CUDA graphs. Half
    the time it uses token ids that do not fit in 16 bits.
    """
    limit = _near_a_power_of_two(random, 2048, MAX_MODEL_LEN)
    sequences = _near_a_power_of_two(random, 64, MAX_SEQUENCES)
    budget = _near_a_power_of_two(random, 4096, 16_384)
    engine: dict[str, Any] = case.engine | {
        "block_size": 16,
        "max_model_len": limit,
        "max_num_seqs": sequences,
        "max_num_batched_tokens": budget
        if case.engine["enable_chunked_prefill"]
        else max(limit, budget),
    }
    if "compilation_config" in engine:
        sizes = random.sample([2**power for power in range(1, 12)], 3)
        engine["compilation_config"] = {"cudagraph_capture_sizes": sorted(sizes)}
    return with_a_large_cache(case, engine).changed(high_token_ids=random.random() < 0.5)


def large_workload(random: Random, case: Case) -> list[Request]:
    """Return either many short requests or one or two long ones, for a large engine."""
    engine: dict[str, Any] = case.engine
    if random.random() < 0.5:
        count = _near_a_power_of_two(random, 32, engine["max_num_seqs"] + 1)
        return many_short_requests(case, count, random.choice((1, 2, 3)))
    longest = case.max_model_len - 1
    lengths = [_near_a_power_of_two(random, 256, longest) for _ in range(random.randint(0, 2))]
    return [
        Request(
            prompt_len=length,
            max_tokens=random.choice((1, 1, 3)),
            arrive_step=random.choice((0, 0, 1)),
            include_output_tokens=random.random() < 0.3,
        )
        for length in lengths or [longest - random.randint(0, 2)]
    ]
