"""The scenarios of `canary`. Each is a function that sends one pattern of requests.

Most scenarios first send a prompt alone, as the reference, and then send requests that start with
the same tokens. `verdicts` compares the saved files afterwards.
"""

import base64
import functools
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .attempt import Attempt, NotApplicableError, Request

_LENGTHS_NEAR_GRAPH_SIZES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257)
_CROWD = (47, 33, 17, 48, 5, 16, 31, 40, 9, 24, 2, 45)
_LIGHT_CROWD = (23, 17, 9, 5)
_CHANGED_POSITIONS = (3, 6, 11)
_BATCHES_OF_FILES, _BATCH_OF_FILES = 8, (6, 8, 9, 11, 12, 15, 18)
_MAX_DECODED_TOKENS = 256
_SHORT = 48
_EMBEDDINGS = 5
_UNALIGNED_OFFSET = 37
_MAX_PREFIX_CACHE_PROMPT = 4096


def lengths(attempt: Attempt) -> None:
    """Send prefixes of one prompt, with lengths near the block size and common CUDA graph sizes."""
    block_size = attempt.connection.info.block_size
    text = attempt.prompt(max(*_LENGTHS_NEAR_GRAPH_SIZES, block_size + 1) + 1)
    reference = attempt.send_alone(text)
    for length in sorted({*_LENGTHS_NEAR_GRAPH_SIZES, block_size - 1, block_size, block_size + 1}):
        if 0 < length < len(text):
            attempt.send_alone(text[:length], reference)
    has_counters = attempt.connection.info.replicas and block_size < len(text)
    attempt.confirm(has_counters, "the server's KV cache block size", "block-edge")
    attempt.confirm(False, "which prompts were padded to a CUDA graph size")


def crowd(attempt: Attempt) -> None:
    """Send prefixes of two prompts concurrently, so that they share batches."""
    sizes = _LIGHT_CROWD if attempt.is_light else _CROWD
    references = [
        attempt.send_alone(attempt.prompt(max(sizes[first::2]) + 1)) for first in range(2)
    ]
    requests = [
        attempt.new_request(references[number % 2].tokens[:size], references[number % 2])
        for number, size in enumerate(sizes)
    ]
    with attempt.counter_increase("iteration_tokens_total_count") as steps:
        attempt.send(*requests)
    attempt.confirm(0 < steps[0] < len(requests), "that the requests ran in the same batch")


def changed_token(attempt: Attempt) -> None:
    """Send prefixes of a prompt with the last token replaced, which must change the last row.

    A server that saves the same rows for every prompt would pass all the other comparisons.
    """
    reference = attempt.send_alone(text := attempt.prompt(max(_CHANGED_POSITIONS) + 1))
    for position in _CHANGED_POSITIONS:
        others = (token for token in attempt.prompt(_SHORT)[::-1] if token != text[position])
        request = attempt.new_request([*text[:position], next(others)], reference)
        request.saved.has_other_last_token = True
        attempt.send(request)


def many_files(attempt: Attempt) -> None:
    """Send 64 short prompts, enough to be likely to catch a fault that affects one file in 20."""
    for _ in range(_BATCHES_OF_FILES):
        reference = attempt.send_alone(attempt.prompt(max(_BATCH_OF_FILES)))
        attempt.send(
            *(attempt.new_request(reference.tokens[:size], reference) for size in _BATCH_OF_FILES)
        )


def late_arrival(attempt: Attempt) -> None:
    """Send a prompt while another request is decoding."""
    reference = attempt.send_alone(attempt.prompt(20 if attempt.is_light else 40))
    _send_during_decode(attempt, attempt.new_request(reference.tokens, reference))


def _send_during_decode(attempt: Attempt, late: Request) -> None:
    """Start a streaming request, and send `late` once that request is decoding.

    The decoding request is ahead of `late` in the scheduler's queue, so it runs in every step.
    """
    count = min(_MAX_DECODED_TOKENS, attempt.connection.info.max_model_len - 8)
    decoding = attempt.new_request(
        attempt.prompt(8), max_tokens=count, ignore_eos=True, stream=True
    )
    has_started, was_still_decoding = threading.Event(), threading.Event()

    def until_the_late_reply() -> bool:
        has_started.set()
        if late.reply:
            was_still_decoding.set()
        return not late.reply

    def decode() -> None:
        try:
            attempt.send_one(decoding)
        finally:
            has_started.set()

    def arrive() -> None:
        has_started.wait()
        attempt.send_one(late)

    decoding.keep_streaming, decoding.expects_path = until_the_late_reply, False
    attempt.run_concurrently(decode, arrive)
    attempt.confirm(
        was_still_decoding.is_set(),
        "that the prompt arrived while another request was decoding",
        "late-arrival",
    )


def _require_a_prefix_cache(attempt: Attempt, blocks: int) -> int:
    """Return the server's KV cache block size, for a scenario that needs a prefix cache hit.

    Raise NotApplicableError, which skips the scenario, if prefix caching is off or if `blocks`
    blocks do not fit in the longest allowed prompt.
    """
    block_size = attempt.connection.info.block_size
    if attempt.connection.info.caches_prefixes is False:
        raise NotApplicableError("The server has prefix caching turned off.")
    if blocks * block_size + 3 > min(attempt.connection.max_prompt_len, _MAX_PREFIX_CACHE_PROMPT):
        raise NotApplicableError(
            f"This scenario needs a prompt of over {blocks} cache blocks of {block_size} tokens. "
            "That exceeds --max-tokens, the server's --max-model-len, or the scenario's own limit "
            f"of {_MAX_PREFIX_CACHE_PROMPT} tokens."
        )
    return block_size


def _send_after_caching(attempt: Attempt, first: list[int], text: list[int]) -> None:
    """Send `first` to fill the prefix cache, and then send `text`, which should hit the cache.

    The saved file is compared with that of `text` sent without a cache hit.
    """
    reference, salt = attempt.send_alone(text), secrets.token_hex(16)
    attempt.send_alone(first, reference if first == text[: len(first)] else None, cache_salt=salt)
    with attempt.counter_increase("prefix_cache_hits_total") as hits:
        attempt.send(request := attempt.new_request(text, reference, cache_salt=salt))
    assert request.reply
    attempt.confirm(hits[0] > 0 or request.reply.cached_tokens, "a prefix cache hit", "prefix-hit")


def prefix_hit(attempt: Attempt) -> None:
    """Send a prompt whose first two blocks are already in the prefix cache.

    Two are needed because, with a drafter, vLLM drops the last block of a cache hit.
    """
    block_size = _require_a_prefix_cache(attempt, 2)
    text = attempt.prompt(2 * block_size + 5)
    _send_after_caching(attempt, text[: 2 * block_size + 1], text)


def repeated_block(attempt: Attempt) -> None:
    """Send a prompt that starts with two cached KV blocks, and then repeats the second's tokens.

    The repeats are at other positions, so the server must not take their states from the prefix
    cache.
    """
    block_size = _require_a_prefix_cache(attempt, 4)
    text = attempt.prompt(2 * block_size + 3)
    _send_after_caching(
        attempt,
        text,
        text[: 2 * block_size] + text[block_size : 2 * block_size] + text[block_size:],
    )


def replicas(attempt: Attempt) -> None:
    """Send the same prompt to each data-parallel replica in turn.

    Each replica therefore gets its request after idling while the others worked.
    """
    if (count := attempt.connection.info.replicas or 1) == 1:
        raise NotApplicableError(
            "This scenario needs several data-parallel replicas, which the server's /metrics does "
            "not show."
        )
    reference = attempt.send_alone(
        attempt.prompt(min(2 * attempt.connection.info.block_size + 3, 131))
    )
    salt = secrets.token_hex(16)
    for replica in [*range(count)] * (1 if attempt.is_light else 2):
        request = attempt.new_request(reference.tokens, reference, cache_salt=salt)
        request.replica = replica
        attempt.send(request)


def _send_decoding_request(attempt: Attempt, **options: object) -> None:
    """Send a prompt alone, and then again with extra JSON `options` and a few decode steps.

    The hidden states in the two saved files are compared afterwards.
    """
    reference = attempt.send_alone(
        attempt.prompt(min(_SHORT, attempt.connection.info.max_model_len // 2))
    )
    attempt.send_alone(
        reference.tokens, reference, **{"max_tokens": 4, "ignore_eos": True} | options
    )


def streaming(attempt: Attempt) -> None:
    """Send a request with a streamed reply."""
    _send_decoding_request(attempt, stream=True)
    attempt.conditions.add("streamed")


def _with_output_rows(attempt: Attempt, prompt: list[int], **options: object) -> None:
    """Send `prompt` with `include_output_tokens`, so that generated tokens' states are saved too.

    Then send the prompt plus the generated tokens as a plain prompt, whose file the first is
    compared with. Skip the scenario if the server saves only the prompt's rows.
    """
    options |= {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    request = attempt.new_request(
        prompt, None, kv_transfer_params={"include_output_tokens": True}, **options
    )
    attempt.send(request)
    if request.saved.token_ids == prompt:
        raise NotApplicableError("This server saves no rows for generated tokens.")
    assert request.reply
    request.saved.tokens = prompt + request.reply.output[:-1]
    request.saved.reference = attempt.send_alone(request.saved.tokens)


def output_rows(attempt: Attempt) -> None:
    """Test `include_output_tokens`, with free generation and with one token forced to repeat.

    When vLLM extracts hidden states, its speculative draft token is a copy of the last token. A
    draft is therefore accepted, and its row saved, only when a token repeats.
    """
    _with_output_rows(attempt, attempt.prompt(13))
    prompt = attempt.prompt(13)
    _with_output_rows(attempt, prompt, allowed_token_ids=prompt[-1:])
    attempt.conditions.add("output-rows")


def chat(attempt: Attempt) -> None:
    """Send a chat message, and compare its file with that of the same tokens sent as a prompt."""
    connection = attempt.connection
    messages = [{"role": "user", "content": connection.prompts.text(1)}]
    tokens = connection.server.tokenize(connection.info.model, messages=messages)
    if len(tokens) > connection.max_prompt_len:
        raise NotApplicableError(
            f"One chat message takes {len(tokens)} tokens, more than --max-tokens or the server's "
            "--max-model-len allows."
        )
    attempt.send_alone(tokens, attempt.send_alone(tokens), messages=messages)


def disconnect(attempt: Attempt) -> None:
    """Disconnect a streaming request after its first token, and then send its prompt again.

    Waiting for a token ensures that the request is no longer queued. Aborting a queued request
    kills the engine in some releases.
    """
    room = attempt.connection.info.max_model_len // 2
    reference = attempt.send_alone(
        attempt.prompt(min(attempt.connection.info.block_size + 9, room, 1200))
    )
    count = min(room, _MAX_DECODED_TOKENS)
    request = attempt.new_request(
        reference.tokens, reference, max_tokens=count, ignore_eos=True, stream=True
    )
    request.keep_streaming, request.expects_path = lambda: False, False
    with attempt.counter_increase("generation_tokens_total") as generated:
        attempt.send(request)
    attempt.send_alone(reference.tokens, reference)
    attempt.confirm(0 < generated[0] < count, "that the request was aborted", "abort-decoding")


def long_prompt(attempt: Attempt) -> None:
    """Send the longest prompt that the limits allow, and then a slightly shorter prefix of it.

    The limits are --max-tokens, the server's --max-model-len, and half of the tokens that this pass
    over the scenarios may still send. The two lengths put the last prefill chunk and the last
    sliding window on different rows.
    """
    text = attempt.prompt(max(attempt.spare_tokens // 2, _SHORT))
    reference = attempt.send_alone(text)
    attempt.send_alone(text[: max(len(text) - _UNALIGNED_OFFSET, len(text) // 2)], reference)
    attempt.confirm(
        False,
        f"that a prompt of {len(text)} tokens exceeds the server's --max-num-batched-tokens and "
        "every sliding window",
    )


def length_limit(attempt: Attempt) -> None:
    """Send a prompt one token short of `max_model_len`, alone and while another request decodes."""
    max_model_len = attempt.connection.info.max_model_len
    if (
        attempt.connection.max_prompt_len < max_model_len - 1
        or 2 * max_model_len > attempt.spare_tokens
    ):
        raise NotApplicableError(
            f"Raise --max-tokens to test a prompt at the server's limit of {max_model_len} tokens."
        )
    salt = secrets.token_hex(16)
    reference = attempt.send_alone(attempt.prompt(max_model_len - 1), cache_salt=salt)
    with attempt.counter_increase("prefix_cache_hits_total") as hits:
        _send_during_decode(
            attempt, attempt.new_request(reference.tokens, reference, cache_salt=salt)
        )
    attempt.conditions.add("length-limit")
    if attempt.connection.info.caches_prefixes is not False:
        attempt.confirm(
            hits[0] > 0, "a prefix cache hit on the longest possible prompt", "prefix-hit"
        )


def two_completions(attempt: Attempt) -> None:
    """Send a request with `n=2`, which should save two files."""
    request = attempt.new_request(attempt.prompt(9), n=2, temperature=1)
    request.files = 2
    attempt.send(request)
    attempt.conditions.add("several-completions")


def two_prompts(attempt: Attempt) -> None:
    """Send one request with two prompts, which should save two files."""
    tokens = attempt.prompt(9)
    request = attempt.new_request(tokens)
    request.options["prompt"], request.files = [tokens, tokens], 2
    attempt.send(request)
    attempt.conditions.add("several-prompts")


def stop_string(attempt: Attempt) -> None:
    """Send a request that ends on a stop string."""
    _send_decoding_request(attempt, max_tokens=16, stop=[" ", "e", "t", "a"])
    attempt.conditions.add("stop-string")


def early_disconnect(attempt: Attempt) -> None:
    """Send long prompts, and disconnect before they are answered, so that vLLM aborts them.

    Three disconnects are timed to occur during the prefill. A fourth is timed to occur while the
    request is still queued behind another.
    """
    text = attempt.prompt(max(attempt.spare_tokens // 8, _SHORT))
    started = time.monotonic()
    reference = attempt.send_alone(text)
    seconds = time.monotonic() - started

    def hang_up(fraction: float, delay: float = 0) -> None:
        time.sleep(delay * seconds)
        request = attempt.new_request(text, reference)
        request.hang_up_after, request.expects_path = fraction * seconds, False
        attempt.send_one(request)
        if (
            request.saved.token_ids
            and text[: len(request.saved.token_ids)] == request.saved.token_ids
        ):
            request.saved.tokens = (
                request.saved.token_ids
            )  # An aborted request may save only a prefix.

    for fraction in (0.1, 0.3, 0.6):
        attempt.run_concurrently(functools.partial(hang_up, fraction))
    ahead = attempt.new_request(text, reference)
    attempt.run_concurrently(lambda: attempt.send_one(ahead), lambda: hang_up(0.2, delay=0.2))
    was_cut_short = any(saved.faults or saved.tokens != text for saved in attempt.saved)
    attempt.confirm(
        was_cut_short, "an abort between two prefill chunks", "abort-running", "chunked-prefill"
    )


def prompt_embeds(attempt: Attempt) -> None:
    """Send a prompt as random embeddings instead of token ids.

    vLLM accepts embeddings only in `torch.save` format. A subprocess creates them, so that `canary`
    itself never imports torch.
    """
    if not (shape := attempt.send_alone(attempt.prompt(_EMBEDDINGS)).shape):
        return
    code = "import sys, torch; torch.save(torch.randn(*map(int, sys.argv[1:])), sys.stdout.buffer)"
    command = [sys.executable, "-P", "-c", code, str(_EMBEDDINGS), str(shape[2])]
    tensor = subprocess.run(command, capture_output=True, check=True).stdout
    saved = attempt.send_alone([], prompt_embeds=base64.b64encode(tensor).decode())
    saved.tokens = saved.token_ids or []  # Embeddings have no token ids, so accept any.
    attempt.conditions.add("prompt-embeds")


@dataclass(frozen=True)
class Scenario:
    """A named pattern of requests, and the rules for when to send it."""

    name: str
    send: Callable[[Attempt], None]
    is_light: bool = False
    """Whether the scenario is among the few small ones that `--every` and `--rounds` repeat."""
    is_open: bool = False
    """Whether the newest tested vLLM still fails the scenario, which then needs `--open`."""
    fatal_bugs: tuple[str, ...] = ()
    """The names of the known vLLM bugs through which the scenario can kill the engine."""
    is_optional: bool = False
    """Whether a healthy server may refuse the requests, so that a refusal is a skip."""
    is_long: bool = False
    """Whether the scenario is too costly to repeat just because a few scattered rows differ.

    Such rows are then accepted as numerical noise.
    """


_DECODE_CRASHES = ("no-new-block", "draft-shape")
SCENARIOS = [
    Scenario("lengths", lengths),
    Scenario("crowd", crowd, is_light=True),
    Scenario("changed-token", changed_token, is_light=True),
    Scenario("many-files", many_files),
    Scenario("late-arrival", late_arrival, is_light=True, fatal_bugs=_DECODE_CRASHES),
    Scenario("prefix-hit", prefix_hit, is_light=True),
    Scenario("repeated-block", repeated_block),
    Scenario("replicas", replicas, is_light=True),
    Scenario("streaming", streaming, fatal_bugs=_DECODE_CRASHES),
    Scenario("output-rows", output_rows, fatal_bugs=_DECODE_CRASHES, is_optional=True),
    Scenario("chat", chat, is_optional=True),
    Scenario("disconnect", disconnect, fatal_bugs=_DECODE_CRASHES),
    Scenario("two-completions", two_completions, is_open=True),
    Scenario("two-prompts", two_prompts, is_open=True),
    Scenario("stop-string", stop_string, is_open=True, fatal_bugs=_DECODE_CRASHES),
    Scenario(
        "prompt-embeds",
        prompt_embeds,
        is_open=True,
        is_optional=True,
        fatal_bugs=("embeddings-kill-v1",),
    ),
    Scenario(
        "early-disconnect", early_disconnect, is_open=True, fatal_bugs=("abort-before-schedule",)
    ),
    Scenario("length-limit", length_limit, fatal_bugs=_DECODE_CRASHES, is_long=True),
    Scenario("long-prompt", long_prompt, is_long=True),
]
