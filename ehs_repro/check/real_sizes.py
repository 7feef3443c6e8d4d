"""Builds cases that run a small test model with the user's real length and batch limits.

They cover long prompts, a full batch, and thousands of requests on one engine to reveal leaks.
"""

from dataclasses import dataclass
from typing import Any

from ..cases import MAX_MODEL_LEN, MAX_SEQUENCES, Case, Request
from ..results import Condition
from ..search.sizes import many_short_requests, one_at_a_time, with_a_large_cache
from .scale import graph_sizes

# The defaults of `vllm serve` on an H100.
_DEFAULT_BUDGET, _DEFAULT_SEQUENCES = 8192, 1024
_SOAK_REPETITIONS, _SOAK_REQUESTS = 16, 128
_BOUNDED = {
    "max_model_len": (MAX_MODEL_LEN, "prompts of more than {:,} tokens"),
    "max_num_batched_tokens": (MAX_MODEL_LEN, "batches of more than {:,} tokens"),
    "max_num_seqs": (MAX_SEQUENCES, "more than {:,} sequences"),
}


@dataclass(frozen=True)
class RealSizes:
    """The cases that use the server's real length and batch limits, and report text about them."""

    cases: dict[str, Case]
    """The cases, each under a phrase for what it tests."""
    summary: str
    too_large: list[str]
    """Phrases for the sizes that stay untested, such as "more than 1,024 sequences"."""


def _server_sizes(
    given: dict[str, Any], model_limit: int | None, is_chunked: bool
) -> dict[str, int]:
    """Return the server's `max_model_len`, `max_num_batched_tokens` and `max_num_seqs`.

    Values that are not in the arguments `given` get vLLM's defaults on an H100. `model_limit` is
    the model's `max_position_embeddings`, and `is_chunked` is whether chunked prefill is on.
    """
    limit = given.get("max_model_len", -1)
    limit = limit if limit > 0 else model_limit or MAX_MODEL_LEN + 1
    budget = given.get("max_num_batched_tokens") or max(_DEFAULT_BUDGET, 0 if is_chunked else limit)
    sequences = given.get("max_num_seqs") or min(_DEFAULT_SEQUENCES, budget)
    return {"max_model_len": limit, "max_num_batched_tokens": budget, "max_num_seqs": sequences}


def _boundary_requests(case: Case) -> list[Request]:
    """Return requests whose lengths are at the engine's size limits, each to be batched alone.

    For each CUDA graph capture size, and for `max_num_batched_tokens`, one prompt has exactly that
    many tokens and one has a token more. The last request decodes up to `max_model_len`.
    """
    engine: dict[str, Any] = case.engine
    longest, budget = case.max_model_len - 1, engine["max_num_batched_tokens"]
    boundaries = [budget, *engine.get("compilation_config", {}).get("cudagraph_capture_sizes", [])]
    lengths = sorted(
        {boundary + more for boundary in boundaries for more in (0, 1) if boundary + more < longest}
    )
    to_the_limit = Request(prompt_len=max(longest - 2, 1), max_tokens=4, include_output_tokens=True)
    return one_at_a_time(case, [*(Request(prompt_len=length) for length in lengths), to_the_limit])


def _soak_requests(case: Case) -> list[Request]:
    """Return the short requests that the leak test sends repeatedly to one engine.

    Every eighth request generates several tokens, and most of those are aborted partway.
    """
    requests = many_short_requests(case, _SOAK_REQUESTS, max_tokens=1)
    for at in range(0, len(requests), 8):
        requests[at] = requests[at].changed(max_tokens=4, abort_step=2 if at % 32 else None)
    return requests


def real_sizes(scaled: Case, given: dict[str, Any], model_limit: int | None) -> RealSizes:
    """Return cases with the settings of `scaled`, but the server's real length and batch limits.

    The limits come from the `vllm serve` arguments `given`, capped at what ehs-repro supports.
    `model_limit` is the model's `max_position_embeddings`.
    """
    real = _server_sizes(given, model_limit, bool(scaled.engine["enable_chunked_prefill"]))
    sizes = {name: min(real[name], maximum) for name, (maximum, _) in _BOUNDED.items()}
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
    cases = {
        "boundary lengths": base.changed(
            requests=_boundary_requests(base), high_token_ids=not base.drafts, needs=needs
        ),
        "a long run": base.changed(requests=_soak_requests(base), soak=_SOAK_REPETITIONS),
        "a full batch": base.changed(
            requests=many_short_requests(base, sequences + 1, max_tokens=3)
        ),
    }
    served = _SOAK_REPETITIONS * _SOAK_REQUESTS
    return RealSizes(
        cases,
        f"A small test model also ran with --max-model-len {limit} --max-num-batched-tokens "
        f"{budget} --max-num-seqs {sequences}, and served {served:,} requests in a row.",
        [
            *(
                text.format(maximum)
                for name, (maximum, text) in _BOUNDED.items()
                if real[name] > maximum
            ),
            f"more than {blocks:,} KV cache blocks or {served:,} requests",
        ],
    )
