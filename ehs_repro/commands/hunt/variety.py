"""The costlier kinds of engine, and the request options, that a hunt mixes in."""

from collections.abc import Callable
from random import Random
from typing import Any, NamedTuple

from ...cases import Case, Request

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
_RANKS: tuple[dict[str, Any], ...] = (
    {"tensor_parallel_size": 2},
    {"data_parallel_size": 2},
    {"distributed_executor_backend": "mp"},
)
Option = dict[str, Any]
_STOP: Option = {"stop": True, "max_tokens": 6}
_OF_REQUESTS: tuple[Option, ...] = ({"n": 2}, _STOP, {"own_path": True})
_EMBEDDINGS: Option = {"prompt_embeds": True}
_OF_THE_SERVER: tuple[Option, ...] = ({"stream": True}, {"chat": True})


def _changed(case: Case, engine: dict[str, Any] | None = None, **fields: Any) -> Case:
    return case.changed(engine=case.engine | (engine or {}), **fields)


def _with_its_own_cache(case: Case, **fields: Any) -> Case:
    """Its blocks are of several kinds and sizes, so a count of them says little."""
    case = _changed(case, {"num_gpu_blocks_override": 64, "block_size": 16}, **fields)
    return _changed(case, {"max_model_len": min(case.max_model_len, 97)})


def _architecture(random: Random, case: Case) -> Case:
    model = f"{random.choice(_ARCHITECTURES)}ForCausalLM"
    return _with_its_own_cache(case, model=model, layers=random.sample(range(5), 3))


def _ranks(random: Random, case: Case) -> Case:
    model = random.choice(("stamped", "stamped", "hybrid"))
    ranks = random.choice(_RANKS[1:] if model == "hybrid" else _RANKS)
    return _changed(_with_its_own_cache(case, model=model) if model == "hybrid" else case, ranks)


class Variety(NamedTuple):
    change: Callable[[Random, Case], Case]
    workloads: int
    seconds_to_start: float = 0
    """It is not begun with less time left."""
    options: tuple[tuple[Option, ...], ...] = ((),)
    """The sets of request options, for one of which an engine is built."""

    def draw(self, random: Random, case: Case) -> tuple[Case, tuple[Option, ...]]:
        options = random.choice(self.options) if self.options[1:] else self.options[0]
        case = self.change(random, case)
        # A tokenizer, embeddings and a client's own path are switched on by a case's requests.
        needing = [Request(prompt_len=1, **option) for option in options]
        return (case.changed(requests=needing) if needing else case), options


_PLAIN = Variety(lambda random, case: case, 48)
_FP8 = Variety(lambda random, case: _changed(case, {"kv_cache_dtype": "fp8"}), 16)
_OPTIONS = _PLAIN._replace(workloads=32, options=(_OF_REQUESTS, (*_OF_REQUESTS, _EMBEDDINGS)))
_HYBRID = Variety(lambda random, case: _with_its_own_cache(case, model="hybrid"), 10, 10)
_SERVER = Variety(lambda random, case: _changed(case, via="server"), 12, 20, (_OF_REQUESTS,))
# In this order, over and over. Most of the time goes to the cheap ones.
CYCLE = (
    *(_PLAIN, _PLAIN, _PLAIN, _OPTIONS, _PLAIN, _HYBRID, _PLAIN, Variety(_architecture, 5, 30)),
    *(_PLAIN, _FP8, _PLAIN, Variety(_ranks, 12, 30), _OPTIONS, _SERVER),
)


def with_options(
    random: Random, case: Case, built_for: tuple[Option, ...], requests: list[Request]
) -> list[Request]:
    """The requests, one of which may get an option that this engine can take."""
    options = [*built_for]
    if case.uses_server:
        options += _OF_THE_SERVER
    if case.size_of("data") > 1:
        options += [{"rank": rank} for rank in range(case.size_of("data"))]
    if not options:
        return requests
    options = [{}, {}, {}, *options]
    at, chosen = random.randrange(len(requests)), random.choice(options)
    requests = [*requests]
    requests[at] = requests[at].model_copy(update=chosen)
    if (
        case.uses_server
        and random.random() < 0.1
        and not {"chat", "own_path", "stop"} & chosen.keys()
        and at == len(requests) - 1
    ):
        requests.append(requests[at].model_copy(update={"with_previous": True}))
    return requests
