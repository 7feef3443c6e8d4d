"""Adds random inputs other than token ids to generated requests, such as adapters and salts.

Each `with_*` function takes a workload, and returns it with one kind of input.
"""

from collections.abc import Callable
from random import Random
from typing import Any

from ..cases import Adapter, BadWord, Case, Request, Sampling, SharedPrefix

SHORTEST_WITH_IMAGE = 20
"""A prompt length that holds a generated image, for each architecture that the search uses."""
_GRAMMAR: dict[str, Any] = {"structured_output": True}
_SALTS = (None, None, "one", "two")
_ADAPTERS = (None, *(Adapter(name=name) for name in "aabbc"))
_REPLACEMENTS = (
    Adapter(name="a", version=1),
    Adapter(name="a", version=2, folder="other"),
    Adapter(name="d", folder="b"),
)


def _with_twins(
    random: Random, requests: list[Request], draw: Callable[[Request], dict[str, Any]]
) -> list[Request]:
    """Return the requests plus a few that repeat their tokens, each with inputs from `draw`.

    The inputs come from a small set, so some requests with equal tokens have equal inputs too.
    """
    requests = [*requests]
    for _ in range(random.choice((1, 2, 2, 3))):
        source = random.randrange(len(requests))
        length = requests[source].prompt_len
        twin = Request(
            prompt_len=length,
            max_tokens=requests[source].max_tokens,
            right_drafts=requests[source].right_drafts,
            arrive_step=requests[-1].arrive_step + random.choice((0, 1, 3)),
            shares_prefix=SharedPrefix(request=source, tokens=length),
        )
        requests.append(twin)
    return [request.changed(**draw(request)) for request in requests]


def _isolation(random: Random) -> dict[str, Any]:
    return {"cache_salt": random.choice(_SALTS), "skip_reading_prefix_cache": random.random() < 0.1}


def with_salts_and_embeddings(random: Random, case: Case, requests: list[Request]) -> list[Request]:
    has_embeddings = random.random() < 0.5

    def draw(request: Request) -> dict[str, Any]:
        if not has_embeddings or random.random() < 0.2:
            return _isolation(random)
        last = request.prompt_len - 1
        positions = random.choice(([0], [last], [last // 2], [*range(0, last + 1, 2)]))
        zero_ids = random.random() < 0.1
        return {"prompt_embeds": True, "id_positions": positions, "zero_ids": zero_ids}

    return _with_twins(random, requests, draw)


def with_adapters(random: Random, case: Case, requests: list[Request]) -> list[Request]:
    adapters = _ADAPTERS + (_REPLACEMENTS if random.random() < 0.3 else ())
    return _with_twins(random, requests[:4], lambda _: {"adapter": random.choice(adapters)})


def with_images(random: Random, case: Case, requests: list[Request]) -> list[Request]:
    def draw(request: Request) -> dict[str, Any]:
        has_image = request.prompt_len >= SHORTEST_WITH_IMAGE and random.random() < 0.85
        return {"image": True, "image_number": random.randrange(2)} if has_image else {}

    return _with_twins(random, requests[:4], draw)


def _sampling(random: Random, output_length: int) -> Sampling:
    """Return one to three random sampling settings that fit an output of this length."""
    start = random.randrange(output_length)
    settings: list[dict[str, Any]] = [
        {"bad_word": BadWord(start=start, tokens=random.randint(1, min(output_length - start, 3)))},
        {"stop_token_at": random.randrange(output_length)},
        {"stop_token_at": start, "min_tokens": random.randint(0, output_length)},
        {"logit_bias": random.choice((-4, 2, 8))},
        {"presence_penalty": random.choice((-2, 2))},
        {"frequency_penalty": random.choice((-1, 1.5))},
        {"repetition_penalty": random.choice((0.7, 1.5))},
    ]
    # With few allowed tokens the output repeats itself, so that the penalties have an effect.
    chosen = random.choice(({}, {"allowed_tokens": 4}, {"allowed_tokens": 4}, _GRAMMAR))
    if chosen is _GRAMMAR:
        settings = [each for each in settings if "stop_token_at" not in each]
    for setting in random.sample(settings, random.randint(1, 2)):
        chosen = chosen | setting
    return Sampling(**chosen)


def with_sampling(random: Random, case: Case, requests: list[Request]) -> list[Request]:
    def draw(request: Request) -> dict[str, Any]:
        longer = request.changed(max_tokens=random.choice((4, 6, 8)))
        sampling = _sampling(random, longer.output_length(case.max_model_len))
        chosen = {"max_tokens": longer.max_tokens, "sampling": sampling}
        return chosen if random.random() < 0.8 else _isolation(random)

    return _with_twins(random, requests[:3], draw)
