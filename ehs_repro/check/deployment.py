"""Builds the cases that start `vllm serve` with the user's own arguments.

The arguments also select the requests. For example, a server with LoRA gets requests with adapters.
"""

from typing import Any

from ..cases import Adapter, Case, Request, ServeLine, SharedPrefix
from .changes import PARSERS
from .scale import Plan

_FOR_ANY_MODEL = ("speculative_config", "kv_transfer_config", "reasoning_parser", "stream_interval")
"""The engine arguments that the test model gets in addition to its case's own settings."""
_STEPS_APART = 12


def _as_written(base: Case, plan: Plan, line: ServeLine, requests: list[Request]) -> Case:
    """Return `base` behind a server that has the arguments `line` and the user's parallelism."""
    engine = base.engine | plan.parallelism | plan.offloading
    engine.pop("num_gpu_blocks_override", None)
    # vLLM decides this by the model, unless the user did or the plan had to turn it off.
    if engine["enable_chunked_prefill"] and "enable_chunked_prefill" not in plan.given:
        del engine["enable_chunked_prefill"]
    added = plan.connectors.added
    return base.changed(via="server", serve=line, engine=engine, requests=requests, connector=added)


def _on_ranks(requests: list[Request], plan: Plan) -> list[Request]:
    """Send the first request to the last data-parallel rank, and the others later to rank 0.

    Each of the ranks then runs while the other is idle.
    """
    if (last := plan.parallelism.get("data_parallel_size", 1) - 1) == 0:
        return requests
    first, *others = requests
    later = [each.changed(rank=0, arrive_step=each.arrive_step + _STEPS_APART) for each in others]
    return [first.changed(rank=last), *later]


def _adapter_requests(given: dict[str, Any], length: int, source: int, step: int) -> list[Request]:
    """Return requests that have the tokens of request `source`, and up to two LoRA adapters."""
    same = Request(
        prompt_len=length,
        arrive_step=step,
        shares_prefix=SharedPrefix(request=source, tokens=length),
    )
    names = "ab"[: given.get("max_loras", 1)]
    return [same.changed(adapter=Adapter(name=name)) for name in names]


def without_parsers(line: ServeLine) -> ServeLine:
    return line.changed(left_out=[*line.left_out, *PARSERS])


def model_deployment(base: Case, plan: Plan, line: ServeLine) -> Case:
    """Return the case `base` of the user's model or drafter, served with the user's arguments."""
    requests = [each.changed(prompt_logprobs=False) for each in base.requests]
    step = requests[-1].arrive_step + 1
    line = without_parsers(line)
    if plan.given.get("enable_lora"):
        source = min(1, len(requests) - 1)
        requests += _adapter_requests(plan.given, requests[source].prompt_len, source, step)
    if plan.given.get("enable_prompt_embeds"):
        length = requests[0].prompt_len
        requests.append(Request(prompt_len=length, prompt_embeds=True, arrive_step=step))
    return _as_written(base, plan, line, _on_ranks(requests, plan))


def _client_requests(base: Case, has_tools: bool) -> list[Request]:
    """Return one request for each option that real clients use, to be sent one after another."""
    short = Request(prompt_len=min(5, base.max_model_len - 1), max_tokens=2)
    options: list[dict[str, Any]] = [
        {"prompt_len": min(33, base.max_model_len - 1), "max_tokens": 1},
        {"chat": True, "tools": has_tools},
        {"stream": True},
        {"stop": True, "max_tokens": 6},
        {"n": 2},
        {},
        {"max_tokens": base.max_model_len},
    ]
    *others, first_prompt, long = (
        short.changed(arrive_step=at * 2 * _STEPS_APART, **each) for at, each in enumerate(options)
    )
    aborted = long.changed(abort_step=long.arrive_step + _STEPS_APART + 4)
    return [*others, first_prompt, first_prompt.changed(with_previous=True), aborted]


def client_deployment(plan: Plan, line: ServeLine, has_tools: bool, is_alone: bool) -> Case:
    """Return a case that sends stop strings, streams and so on to the built-in test model.

    The user's model cannot take those requests, because its tokenizer is not available. If no model
    is named, this server `is_alone`, and gets every argument that does not describe a model.
    Otherwise it gets the server's own arguments, and has one rank.
    """
    base, given = plan.cases[-1], plan.given
    requests = _client_requests(base, has_tools)
    if is_alone:
        line = line.changed(left_out=sorted({*line.left_out, *model_arguments(plan)}))
        return _as_written(base, plan, line, _on_ranks(requests, plan))
    others = given.keys() - {*base.engine, *_FOR_ANY_MODEL}
    line = line.changed(left_out=sorted({*line.left_out, *others}))
    return _as_written(base, Plan([], given), line, requests)


def model_arguments(plan: Plan) -> list[str]:
    """Return the names of the user's arguments that mean nothing unless a model is named."""
    named = (*plan.model_settings, "dtype", "quantization", "enable_lora")
    return sorted(plan.given.keys() & named)
