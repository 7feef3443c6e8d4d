"""The stamped model at the server's own sizes: long prompts, a full batch, and a soak."""

from dataclasses import dataclass
from typing import Any

from ..cases import MAX_MODEL_LEN, MAX_SEQUENCES, Case, Request
from ..results import Condition
from ..search.sizes import crowd, in_turn, with_a_large_cache
from .scale import graph_sizes

# What `vllm serve` chooses on an H100.
_USUAL_BUDGET, _USUAL_SEQUENCES = 8192, 1024
_SOAK_ROUNDS, _SOAK_REQUESTS = 16, 128
_BOUNDED = {
    "max_model_len": (MAX_MODEL_LEN, "prompts of more than {:,} tokens"),
    "max_num_batched_tokens": (MAX_MODEL_LEN, "batches of more than {:,} tokens"),
    "max_num_seqs": (MAX_SEQUENCES, "more than {:,} sequences"),
}


@dataclass(frozen=True)
class RealSizes:
    cases: list[Case]
    summary: str
    too_large: list[str]


def _own_sizes(given: dict[str, Any], models_limit: int | None, is_chunked: bool) -> dict[str, int]:
    limit = given.get("max_model_len", -1)
    limit = limit if limit > 0 else models_limit or MAX_MODEL_LEN + 1
    budget = given.get("max_num_batched_tokens") or max(_USUAL_BUDGET, 0 if is_chunked else limit)
    sequences = given.get("max_num_seqs") or min(_USUAL_SEQUENCES, budget)
    return {"max_model_len": limit, "max_num_batched_tokens": budget, "max_num_seqs": sequences}


def _boundaries(case: Case) -> list[Request]:
    """Each graph filled and overrun, the token budget likewise, and the length limit."""
    engine: dict[str, Any] = case.engine
    longest, budget = case.max_model_len - 1, engine["max_num_batched_tokens"]
    edges = [budget, *engine.get("compilation_config", {}).get("cudagraph_capture_sizes", [])]
    lengths = sorted({edge + more for edge in edges for more in (0, 1) if edge + more < longest})
    to_the_limit = Request(prompt_len=max(longest - 2, 1), max_tokens=4, include_output_tokens=True)
    return in_turn(case, [*(Request(prompt_len=length) for length in lengths), to_the_limit])


def _of_a_soak(case: Case) -> list[Request]:
    """Some decode, and some of those are given up."""
    requests = crowd(case, _SOAK_REQUESTS, max_tokens=1)
    for at in range(0, len(requests), 8):
        changes = {"max_tokens": 4, "abort_step": 2 if at % 32 else None}
        requests[at] = requests[at].changed(**changes)
    return requests


def real_sizes(scaled: Case, given: dict[str, Any], models_limit: int | None) -> RealSizes:
    own = _own_sizes(given, models_limit, bool(scaled.engine["enable_chunked_prefill"]))
    sizes = {name: min(own[name], most) for name, (most, _) in _BOUNDED.items()}
    limit, budget, sequences = sizes.values()
    engine: dict[str, Any] = scaled.engine | sizes
    if threshold := given.get("long_prefill_token_threshold"):
        engine["long_prefill_token_threshold"] = min(threshold, limit)
    if graphs := engine.get("compilation_config"):
        captured = graph_sizes({"max_num_seqs": sequences} | given, budget)
        engine["compilation_config"] = graphs | {"cudagraph_capture_sizes": captured}
    base = with_a_large_cache(scaled, engine)
    blocks = base.engine["num_gpu_blocks_override"]
    needs: list[Condition] = ["length-limit"] if limit > 4 else []
    cases = [
        base.changed(requests=_of_a_soak(base), soak=_SOAK_ROUNDS),
        base.changed(requests=_boundaries(base), high_token_ids=not base.drafts, needs=needs),
        base.changed(requests=crowd(base, sequences + 1, max_tokens=3)),
    ]
    served = _SOAK_ROUNDS * _SOAK_REQUESTS
    return RealSizes(
        cases,
        f"The stamped model also ran with --max-model-len {limit} --max-num-batched-tokens "
        f"{budget} --max-num-seqs {sequences}, and served {served:,} requests in a row.",
        [
            *(text.format(most) for name, (most, text) in _BOUNDED.items() if own[name] > most),
            f"more than {blocks:,} blocks or {served:,} requests",
        ],
    )
