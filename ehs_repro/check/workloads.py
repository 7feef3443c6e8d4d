"""The fixed requests that `check` runs: before its random ones, and to test workaround flags."""

import itertools
from collections.abc import Iterator
from typing import Any

from ..cases import Case, Request, SharedPrefix
from ..cases.connectors import MULTI_CONNECTOR
from ..search.generate import EngineConfiguration, engine_configurations, repeating_a_block
from .scale import Plan


def _fixed_workloads(case: Case) -> list[list[Request]]:
    """Return lists of requests that each trigger one situation on the case's engine.

    The situations are a full cache, a prefix cache hit, decoding, reaching `max_model_len`, aborts,
    and a block of tokens that recurs after a different prefix.
    """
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
    """Yield the engines of `cases` without end, each paired with lists of requests to run on it.

    Each engine first gets the predefined requests of `_fixed_workloads`, and after that random
    requests generated from `seed`.
    """
    fixed = [EngineConfiguration(case, _fixed_workloads(case), is_required=True) for case in cases]
    return itertools.chain(fixed, engine_configurations(seed, cases))


def cases_selected_by_flags(plan: Plan, has_own_connector: bool) -> list[Case]:
    """Return cases on the built-in test model for the features that the arguments turn on.

    Those are offloading and prompts that mix embeddings with token ids. A server that saves files
    with vLLM's own connector also gets a full disk.
    """
    tight, roomy = plan.cases
    longest, cases = tight.max_model_len - 2, []
    first = Request(prompt_len=longest)
    again = first.changed(arrive_step=24, shares_prefix=SharedPrefix(request=0, tokens=longest))
    has_prefix_cache = plan.given.get("enable_prefix_caching", True)
    if plan.offloading or (plan.connectors.added and plan.connectors.added.name != MULTI_CONNECTOR):
        # The requests in between evict the first one's blocks.
        evicting = [first.changed(arrive_step=step) for step in (8, 16)]
        cases.append(
            tight.changed(
                engine=tight.engine | plan.offloading,
                connector=plan.connectors.added,
                requests=[first, *evicting, again],
                needs=["offload-restored"] if has_prefix_cache else [],
            )
        )
    if plan.given.get("enable_prompt_embeds") and has_prefix_cache and longest > 1:
        mixed = {"prompt_embeds": True, "zero_ids": True}
        requests = [
            each.changed(id_positions=[at], **mixed) for at, each in enumerate((first, again))
        ]
        cases.append(roomy.changed(requests=requests))
    if roomy.extracts and not has_own_connector:
        cases.append(roomy.changed(requests=[first], storage="full"))
    return cases


def with_images(architecture: Case) -> Case:
    """Return the case with requests that have equal tokens, and two different images."""
    length = max(each.prompt_len for each in architecture.requests)
    first = Request(prompt_len=length, image=True, image_number=0)
    shared = SharedPrefix(request=0, tokens=length)
    second = first.changed(image_number=1, arrive_step=6, shares_prefix=shared)
    return architecture.changed(requests=[first, second], needs=["image"])


def probes_for(stamped: Case, architecture: Case | None) -> list[Case]:
    """Return small cases for testing whether flags that avoid one bug trigger another.

    One is based on `stamped`, the case for the built-in test model, and one on `architecture`, the
    case for the user's model. If `architecture` is None, the second case uses a small Llama
    instead, or is omitted if the server uses a drafter.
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
