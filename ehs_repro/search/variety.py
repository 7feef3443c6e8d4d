"""The kinds of engine that the random search cycles through, such as fp8 cache or two ranks.

This module also adds options, such as stop strings, to the generated requests.
"""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from ..cases import Adapter, Case, Drafts, Request, Sampling
from ..cases.drafters import Method
from . import request_inputs
from .sizes import large_engine, large_workload

_ARCHITECTURES = (
    "Qwen3",
    "Qwen3Moe",
    "Qwen3Next",
    "GptOss",
    "Gemma4",
    "DeepseekV3",
    "NemotronH",
    "Llama",
)
_DRAFTERS: tuple[tuple[Method, str], ...] = (
    *(("eagle3", "Llama"), ("dflash", "Qwen3"), ("eagle", "Llama"), ("draft_model", "Qwen3")),
    *(("eagle3", "Qwen3"), ("mtp", "DeepseekV3"), ("mtp", "Qwen3Next")),
)
_WITH_ADAPTERS = ("Llama", "Qwen3", "Qwen2", "Gemma4")
_WITH_IMAGES = ("Qwen2_5_VL", "Qwen3VL")
_QUANTIZED_CACHES = ("fp8_per_token_head", "int8_per_token_head", "turboquant_k8v4")
_RANKS: tuple[dict[str, Any], ...] = (
    {"tensor_parallel_size": 2},
    {"data_parallel_size": 2},
    {"distributed_executor_backend": "mp"},
)
Option = dict[str, Any]
_REQUEST_OPTIONS: tuple[Option, ...] = (
    {"n": 2},
    {"stop": True, "max_tokens": 6},
    {"own_path": True},
)
_EMBEDDINGS: Option = {"prompt_embeds": True}
_SERVER_OPTIONS: tuple[Option, ...] = ({"stream": True}, {"chat": True})


def _changed(case: Case, engine: dict[str, Any] | None = None, **fields: Any) -> Case:
    """Return the case with these fields replaced, and `engine` merged into its engine settings."""
    return case.changed(engine=case.engine | (engine or {}), **fields)


def _with_fixed_cache(case: Case, **fields: Any) -> Case:
    """Return the case with a fixed cache size and a short max_model_len.

    Real and hybrid models have cache blocks of several kinds and sizes, so the randomly drawn block
    count is not meaningful for them.
    """
    case = _changed(case, {"num_gpu_blocks_override": 64, "block_size": 16}, **fields)
    return _changed(case, {"max_model_len": min(case.max_model_len, 97)})


def _with_architecture(random: Random, case: Case, names: tuple[str, ...] = _ARCHITECTURES) -> Case:
    """Switch the case to a random real architecture."""
    model = f"{random.choice(names)}ForCausalLM"
    return _with_fixed_cache(case, model=model, layers=random.sample(range(5), 3))


def _with_drafter(random: Random, case: Case) -> Case:
    """Switch the case to speculative decoding with a random drafter and target model."""
    method, target = random.choice(_DRAFTERS)
    drafts = Drafts(method=method, tokens=random.choice((1, 2, 3, 3, 4)))
    case = _with_fixed_cache(case, model=f"{target}ForCausalLM", layers=[], drafts=drafts)
    engine: dict[str, Any] = case.engine
    rows = engine["max_num_seqs"] * (drafts.tokens + 2)
    sizes = {"max_num_batched_tokens": max(engine["max_num_batched_tokens"], rows)}
    if "Next" not in target and random.random() < 0.5:
        # Make the cache so small that requests are preempted.
        sizes["num_gpu_blocks_override"] = case.max_model_len // engine["block_size"] + 4
    return _changed(case, sizes)


def _with_drafts(random: Random, case: Case, request: Request) -> Request:
    """Adapt a request for speculative decoding: generate several tokens, and vary the acceptance.

    `right_drafts` gets two random counts. Each says how many of a step's draft tokens the harness
    overwrites with the correct tokens, so that vLLM accepts them.
    """
    assert case.drafts
    return request.changed(
        max_tokens=random.choice((2, 2, 4, 6)),
        right_drafts=[random.randint(0, case.drafts.tokens) for _ in range(2)],
        prompt_logprobs=random.random() < 0.2,
        include_output_tokens=False,
    )


def _with_ranks(random: Random, case: Case) -> Case:
    """Switch the case to two tensor- or data-parallel ranks, or to the multiprocessing executor.

    A third of the time, also switch to the built-in hybrid test model, without tensor parallelism.
    """
    model = random.choice(("stamped", "stamped", "hybrid"))
    ranks = random.choice(_RANKS[1:] if model == "hybrid" else _RANKS)
    return _changed(_with_fixed_cache(case, model=model) if model == "hybrid" else case, ranks)


def _ready_for(case: Case, **inputs: Any) -> Case:
    """Return the case with prefix caching, and with a placeholder request that has these inputs.

    The engine enables a feature such as LoRA only if one of the case's requests needs it.
    """
    request = Request(prompt_len=1).changed(**inputs)
    return _changed(case, {"enable_prefix_caching": True}, requests=[request])


def _for_adapters(random: Random, case: Case) -> Case:
    """Switch the case to an architecture with LoRA, often with fewer slots than adapters."""
    case = _with_architecture(random, case, _WITH_ADAPTERS)
    case = _changed(case, {"max_loras": random.choice((1, 2, 4))})
    return _ready_for(case, adapter=Adapter(name="a"))


def _for_images(random: Random, case: Case) -> Case:
    model = f"{random.choice(_WITH_IMAGES)}ForConditionalGeneration"
    case = _with_fixed_cache(case, model=model, layers=random.sample(range(1, 5), 2))
    engine: dict[str, Any] = case.engine
    sizes = {key: max(engine[key], 48) for key in ("max_model_len", "max_num_batched_tokens")}
    return _ready_for(
        _changed(case, sizes), image=True, prompt_len=request_inputs.SHORTEST_WITH_IMAGE
    )


def _for_sampling(random: Random, case: Case) -> Case:
    """Switch the case to a drafter, or sometimes to extraction, with a tokenizer."""
    case = (
        _with_drafter(random, case) if random.random() < 0.75 else _with_architecture(random, case)
    )
    return _ready_for(case, sampling=Sampling(structured_output=True))


def _with_quantized_cache(random: Random, case: Case) -> Case:
    dtype = random.choice(_QUANTIZED_CACHES)
    # vLLM supports TurboQuant only for models in which every layer has full attention.
    names = ("Llama", "Qwen3") if dtype.startswith("turbo") else ("Qwen3", "Gemma4", "GptOss")
    return _changed(_with_architecture(random, case, names), {"kv_cache_dtype": dtype})


class Variety(NamedTuple):
    """One kind of engine, such as an engine with an fp8 cache or one behind `vllm serve`."""

    change: Callable[[Random, Case], Case]
    """Turns a case with default random engine settings into a case of this kind."""
    workloads: int
    """How many workloads to run on each such engine."""
    seconds_to_start: float = 0
    """The search skips this kind if fewer than this many seconds remain."""
    options: tuple[tuple[Option, ...], ...] = ((),)
    """Sets of request options, such as `{"n": 2}`. Each engine is built to support one set."""
    draw_workload: Callable[[Random, Case], list[Request]] | None = None
    """Generates one list of requests. If None, the default generator of small lists is used."""
    add_inputs: Callable[[Random, Case, list[Request]], list[Request]] | None = None
    """Gives a generated list of requests inputs other than token ids, such as adapters."""

    def draw(self, random: Random, case: Case) -> tuple[Case, tuple[Option, ...]]:
        """Return the case changed to this kind of engine, and the options its requests may use.

        Those options, such as `{"n": 2}`, are one randomly chosen set from `self.options`. The
        returned case makes the engine support them.
        """
        options = random.choice(self.options) if self.options[1:] else self.options[0]
        case = self.change(random, case)
        # The engine enables a tokenizer, prompt embeddings or client-chosen paths only if a request
        # in the case needs them, so add a placeholder request for each option.
        placeholders = [Request(prompt_len=1, **option) for option in options]
        return (case.changed(requests=placeholders) if placeholders else case), options


_PLAIN = Variety(lambda random, case: case, 48)
_FP8 = Variety(lambda random, case: _changed(case, {"kv_cache_dtype": "fp8"}), 16)
_OPTIONS = _PLAIN._replace(
    workloads=32, options=(_REQUEST_OPTIONS, (*_REQUEST_OPTIONS, _EMBEDDINGS))
)
_HYBRID = Variety(lambda random, case: _with_fixed_cache(case, model="hybrid"), 10, 10)
_SERVER = Variety(lambda random, case: _changed(case, via="server"), 12, 20, (_REQUEST_OPTIONS,))
WITH_A_DRAFTER = Variety(_with_drafter, 8, 30)
_LARGE = Variety(large_engine, 4, 30, draw_workload=large_workload)
_SALTS_AND_EMBEDDINGS = Variety(
    lambda random, case: _ready_for(case, prompt_embeds=True),
    32,
    add_inputs=request_inputs.with_salts_and_embeddings,
)
_ADAPTERS = Variety(_for_adapters, 6, 30, add_inputs=request_inputs.with_adapters)
_IMAGES = Variety(_for_images, 5, 30, add_inputs=request_inputs.with_images)
_SAMPLING = Variety(_for_sampling, 6, 30, add_inputs=request_inputs.with_sampling)
# A search repeats these kinds in this order. Most of its time goes to the cheap kinds.
CYCLE = (
    *(_PLAIN, _PLAIN, _PLAIN, _OPTIONS, _PLAIN, _HYBRID, _SALTS_AND_EMBEDDINGS),
    Variety(_with_architecture, 5, 30),
    *(_PLAIN, _FP8, _PLAIN, Variety(_with_ranks, 12, 30), _OPTIONS, _SERVER, WITH_A_DRAFTER),
    *(_LARGE, _PLAIN, _ADAPTERS, _SALTS_AND_EMBEDDINGS, _SAMPLING, _PLAIN, _IMAGES),
    Variety(_with_quantized_cache, 4, 30),
)


def with_options(
    random: Random, case: Case, built_for: tuple[Option, ...], requests: list[Request]
) -> list[Request]:
    """Return the requests, with at most one of them given a random option, such as a stop string.

    The option comes from `built_for`, the options that this engine supports. For a server it may
    also be streaming or chat, and with data parallelism the choice of a rank. For a server, the
    last request is occasionally repeated as a second prompt of the same HTTP request.

    If the case uses one of vLLM's drafter models, none of that applies, and `_with_drafts` adapts
    every request to speculative decoding.
    """
    if case.real_drafts:
        return [_with_drafts(random, case, request) for request in requests]
    options = [*built_for]
    if case.uses_server:
        options += _SERVER_OPTIONS
    if case.size_of("data") > 1:
        options += [{"rank": rank} for rank in range(case.size_of("data"))]
    if not options:
        return requests
    options = [{}, {}, {}, *options]
    at, chosen = random.randrange(len(requests)), random.choice(options)
    requests = [*requests]
    requests[at] = requests[at].changed(**chosen)
    if (
        case.uses_server
        and random.random() < 0.1
        and not {"chat", "own_path", "stop"} & chosen.keys()
        and at == len(requests) - 1
    ):
        requests.append(requests[at].changed(with_previous=True))
    return requests
