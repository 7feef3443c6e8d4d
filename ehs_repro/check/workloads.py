"""The fixed workloads that `check` runs before its random ones, and the probes for remedies."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..cases import Case, Request, SharedPrefix
from ..search.generate import EngineConfiguration, engine_configurations, repeating_a_block


def _fixed_workloads(case: Case) -> list[list[Request]]:
    """Return workloads for a full cache, a prefix hit, decoding, the length limit and aborts."""
    engine: dict[str, Any] = case.engine
    longest, block = case.max_model_len - 1, engine["block_size"]
    short = min(block + 1, longest)
    whole_blocks = max(longest // block, 1)
    full, rest = divmod(engine["num_gpu_blocks_override"] - 1, whole_blocks)
    filling = [min(blocks * block, longest) for blocks in [whole_blocks] * full + [rest] if blocks]
    decoding = Request(prompt_len=min(3, longest), max_tokens=12, include_output_tokens=True)
    again = SharedPrefix(request=0, tokens=longest)
    return [
        # Fill every cache slot, then send a padded batch. This workload must run first, while
        # blocks are still allocated in order.
        [
            *(Request(prompt_len=n, max_tokens=1) for n in filling),
            Request(prompt_len=min(3, longest)),
        ],
        [
            Request(prompt_len=longest),
            Request(prompt_len=longest, arrive_step=6, shares_prefix=again),
        ],
        [decoding.changed(max_tokens=4), Request(prompt_len=short, arrive_step=1)],
        [decoding],
        [Request(prompt_len=max(longest - 3, 1), max_tokens=8, include_output_tokens=True)],
        [Request(prompt_len=longest, max_tokens=4, abort_step=1)],
        [decoding, Request(prompt_len=short, abort_step=0)],
        [Request(prompt_len=short, max_tokens=12, abort_step=4)],
        *([repeating_a_block(block, 1)] if longest > 2 * block else []),
    ]


def search_configurations(seed: int, cases: list[Case]) -> Iterator[EngineConfiguration]:
    """Return the search's engine configurations: fixed workloads first, then random ones."""
    fixed = [EngineConfiguration(case, _fixed_workloads(case), is_required=True) for case in cases]
    return itertools.chain(fixed, engine_configurations(seed, cases))


def probes_for(stamped: Case, architecture: Case | None) -> list[Case]:
    """Return small cases that show whether a remedy's flags expose another bug.

    One runs the stamped model, and one the user's architecture. If no architecture is available, a
    small Llama replaces it, except on a server that uses a drafter.
    """
    decoding = [Request(prompt_len=min(3, stamped.max_model_len - 1), max_tokens=8)]
    if architecture is None and stamped.drafts:
        return [stamped.changed(requests=decoding)]
    if architecture is None:
        in_the_llama = {0: 0, stamped.num_layers: 4}
        ends = sorted({in_the_llama.get(layer, 2) for layer in stamped.layers} | {2})
        engine = {key: value for key, value in stamped.engine.items() if key != "kv_cache_dtype"}
        architecture = Case(model="llama", layers=ends, engine=engine, requests=decoding)
    return [
        stamped.changed(requests=decoding),
        architecture.changed(requests=[decoding[0].changed(max_tokens=1)]),
    ]
