"""What is sent. Each prompt is held to a request that had the same first tokens, alone."""

import base64
import functools
import secrets
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from .attempt import Ask, NotApplicableError, Trial

_AROUND_GRAPHS = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 63, 64, 65, 127, 129, 255, 257)
_CROWD = (47, 33, 17, 48, 5, 16, 31, 40, 9, 24, 2, 45)
_LIGHT_CROWD = (23, 17, 9, 5)
_CHANGED_POSITIONS = (3, 6, 11)
_BATCHES_OF_FILES, _BATCH_OF_FILES = 8, (6, 8, 9, 11, 12, 15, 18)
_MOST_DECODED = 256
_SHORT = 48
_EMBEDDINGS = 5
_OFF_THE_EDGES = 37
_MOST_IN_A_BLOCK_SCENARIO = 4096


def lengths(trial: Trial) -> None:
    block = trial.link.facts.block
    text = trial.prompt(max(*_AROUND_GRAPHS, block + 1) + 1)
    reference = trial.alone(text)
    for length in sorted({*_AROUND_GRAPHS, block - 1, block, block + 1}):
        if 0 < length < len(text):
            trial.alone(text[:length], reference)
    has_counters = trial.link.facts.replicas and block < len(text)
    trial.confirm(has_counters, "the block size", "block-edge")
    trial.confirm(False, "which lengths were padded to a graph's size")


def crowd(trial: Trial) -> None:
    sizes = _LIGHT_CROWD if trial.is_light else _CROWD
    references = [trial.alone(trial.prompt(max(sizes[first::2]) + 1)) for first in range(2)]
    asks = [
        trial.ask(references[number % 2].tokens[:size], references[number % 2])
        for number, size in enumerate(sizes)
    ]
    with trial.counted("iteration_tokens_total_count") as steps:
        trial.send(*asks)
    trial.confirm(0 < steps[0] < len(asks), "that requests shared a step")


def changed_token(trial: Trial) -> None:
    """A server that saves the same rows for every prompt agrees with itself in all other ways."""
    reference = trial.alone(text := trial.prompt(max(_CHANGED_POSITIONS) + 1))
    for position in _CHANGED_POSITIONS:
        others = (token for token in trial.prompt(_SHORT)[::-1] if token != text[position])
        ask = trial.ask([*text[:position], next(others)], reference)
        ask.saved.has_other_last_token = True
        trial.send(ask)


def many_files(trial: Trial) -> None:
    """Send enough short prompts that a fault in one file of twenty is unlikely to miss them all."""
    for _ in range(_BATCHES_OF_FILES):
        reference = trial.alone(trial.prompt(max(_BATCH_OF_FILES)))
        trial.send(*(trial.ask(reference.tokens[:size], reference) for size in _BATCH_OF_FILES))


def late_arrival(trial: Trial) -> None:
    reference = trial.alone(trial.prompt(20 if trial.is_light else 40))
    _beside_a_decode(trial, trial.ask(reference.tokens, reference))


def _beside_a_decode(trial: Trial, late: Ask) -> None:
    """The one decoding request is ahead of the prompt in the queue, so it misses no step."""
    count = min(_MOST_DECODED, trial.link.facts.limit - 8)
    decoding = trial.ask(trial.prompt(8), max_tokens=count, ignore_eos=True, stream=True)
    has_started, has_outlasted_it = threading.Event(), threading.Event()

    def until_the_late_reply() -> bool:
        has_started.set()
        if late.reply:
            has_outlasted_it.set()
        return not late.reply

    def decode() -> None:
        try:
            trial.play(decoding)
        finally:
            has_started.set()

    def arrive() -> None:
        has_started.wait()
        trial.play(late)

    decoding.goes_on, decoding.owes_a_path = until_the_late_reply, False
    trial.together(decode, arrive)
    trial.confirm(has_outlasted_it.is_set(), "that it joined a decoding batch", "late-arrival")


def _require_a_prefix_cache(trial: Trial, blocks: int) -> int:
    block = trial.link.facts.block
    if trial.link.facts.caches_prefixes is False:
        raise NotApplicableError("Prefix caching is off.")
    if blocks * block + 3 > min(trial.link.longest, _MOST_IN_A_BLOCK_SCENARIO):
        raise NotApplicableError(f"Its prompts would be too long, with blocks of {block} tokens.")
    return block


def _sent_after(trial: Trial, first: list[int], text: list[int]) -> None:
    """`first` fills the prefix cache for `text`."""
    reference, salt = trial.alone(text), secrets.token_hex(16)
    trial.alone(first, reference if first == text[: len(first)] else None, cache_salt=salt)
    with trial.counted("prefix_cache_hits_total") as hits:
        trial.send(ask := trial.ask(text, reference, cache_salt=salt))
    assert ask.reply
    trial.confirm(hits[0] > 0 or ask.reply.cached_tokens, "a prefix hit", "prefix-hit")


def prefix_hit(trial: Trial) -> None:
    """Two blocks, as a drafter's cache gives up the last one that it hits."""
    block = _require_a_prefix_cache(trial, 2)
    text = trial.prompt(2 * block + 5)
    _sent_after(trial, text[: 2 * block + 1], text)


def repeated_block(trial: Trial) -> None:
    """The same tokens after another context are no hit."""
    block = _require_a_prefix_cache(trial, 4)
    text = trial.prompt(2 * block + 3)
    _sent_after(trial, text, text[: 2 * block] + text[block : 2 * block] + text[block:])


def replicas(trial: Trial) -> None:
    """Each has been idle while the others worked."""
    if (count := trial.link.facts.replicas) in (None, 1):
        raise NotApplicableError("/metrics shows no second replica.")
    assert count
    reference = trial.alone(trial.prompt(min(2 * trial.link.facts.block + 3, 131)))
    salt = secrets.token_hex(16)
    for replica in [*range(count)] * (1 if trial.is_light else 2):
        ask = trial.ask(reference.tokens, reference, cache_salt=salt)
        ask.replica = replica
        trial.send(ask)


def _decoding(trial: Trial, **options: object) -> None:
    reference = trial.alone(trial.prompt(min(_SHORT, trial.link.facts.limit // 2)))
    trial.alone(reference.tokens, reference, **{"max_tokens": 4, "ignore_eos": True} | options)


def streaming(trial: Trial) -> None:
    _decoding(trial, stream=True)
    trial.conditions.add("streamed")


def _with_output_rows(trial: Trial, prompt: list[int], **options: object) -> None:
    options |= {"max_tokens": 8, "ignore_eos": True, "return_token_ids": True}
    ask = trial.ask(prompt, None, kv_transfer_params={"include_output_tokens": True}, **options)
    trial.send(ask)
    if ask.saved.token_ids == prompt:
        raise NotApplicableError("This server saves no rows for generated tokens.")
    assert ask.reply
    ask.saved.tokens = prompt + ask.reply.output[:-1]
    ask.saved.reference = trial.alone(ask.saved.tokens)


def output_rows(trial: Trial) -> None:
    """Extraction drafts the last token again, so only a token that repeats has a draft's row."""
    _with_output_rows(trial, trial.prompt(13))
    prompt = trial.prompt(13)
    _with_output_rows(trial, prompt, allowed_token_ids=prompt[-1:])
    trial.conditions.add("output-rows")


def chat(trial: Trial) -> None:
    link = trial.link
    messages = [{"role": "user", "content": link.prose.text(1)}]
    tokens = link.server.tokenize(link.facts.model, messages=messages)
    if len(tokens) > link.longest:
        raise NotApplicableError(f"One message takes {len(tokens)} tokens, which is too many.")
    trial.alone(tokens, trial.alone(tokens), messages=messages)


def disconnect(trial: Trial) -> None:
    """It hangs up after the first token, so never on a request that is still waiting."""
    room = trial.link.facts.limit // 2
    reference = trial.alone(trial.prompt(min(trial.link.facts.block + 9, room, 1200)))
    count = min(room, _MOST_DECODED)
    ask = trial.ask(reference.tokens, reference, max_tokens=count, ignore_eos=True, stream=True)
    ask.goes_on, ask.owes_a_path = lambda: False, False
    with trial.counted("generation_tokens_total") as generated:
        trial.send(ask)
    trial.alone(reference.tokens, reference)
    trial.confirm(0 < generated[0] < count, "that the request was aborted", "abort-decoding")


def long_prompt(trial: Trial) -> None:
    """Two lengths, so that the last chunk and the last window fall on other rows."""
    text = trial.prompt(max(trial.spare_tokens // 2, _SHORT))
    reference = trial.alone(text)
    trial.alone(text[: max(len(text) - _OFF_THE_EDGES, len(text) // 2)], reference)
    trial.confirm(False, f"that {len(text)} tokens are past the token budget and every window")


def length_limit(trial: Trial) -> None:
    limit = trial.link.facts.limit
    if trial.link.longest < limit - 1 or 2 * limit > trial.spare_tokens:
        raise NotApplicableError(f"The limit is {limit} tokens; a larger --max-tokens reaches it.")
    salt = secrets.token_hex(16)
    reference = trial.alone(trial.prompt(limit - 1), cache_salt=salt)
    with trial.counted("prefix_cache_hits_total") as hits:
        _beside_a_decode(trial, trial.ask(reference.tokens, reference, cache_salt=salt))
    trial.conditions.add("length-limit")
    if trial.link.facts.caches_prefixes is not False:
        trial.confirm(hits[0] > 0, "a prefix hit at the limit", "prefix-hit")


def two_completions(trial: Trial) -> None:
    ask = trial.ask(trial.prompt(9), n=2, temperature=1)
    ask.files = 2
    trial.send(ask)
    trial.conditions.add("several-completions")


def two_prompts(trial: Trial) -> None:
    tokens = trial.prompt(9)
    ask = trial.ask(tokens)
    ask.options["prompt"], ask.files = [tokens, tokens], 2
    trial.send(ask)
    trial.conditions.add("several-prompts")


def stop_string(trial: Trial) -> None:
    _decoding(trial, max_tokens=16, stop=[" ", "e", "t", "a"])
    trial.conditions.add("stop-string")


def early_disconnect(trial: Trial) -> None:
    """It hangs up on long prompts that are half done, and on one that waits behind another."""
    text = trial.prompt(max(trial.spare_tokens // 8, _SHORT))
    started = time.monotonic()
    reference = trial.alone(text)
    seconds = time.monotonic() - started

    def hang_up(share: float, delay: float = 0) -> None:
        time.sleep(delay * seconds)
        ask = trial.ask(text, reference)
        ask.patience, ask.owes_a_path = share * seconds, False
        trial.play(ask)
        if ask.saved.token_ids and text[: len(ask.saved.token_ids)] == ask.saved.token_ids:
            ask.saved.tokens = ask.saved.token_ids  # The rows that were computed will do.

    for share in (0.1, 0.3, 0.6):
        trial.together(functools.partial(hang_up, share))
    ahead = trial.ask(text, reference)
    trial.together(lambda: trial.play(ahead), lambda: hang_up(0.2, delay=0.2))
    has_gaps = any(saved.faults or saved.tokens != text for saved in trial.saved)
    trial.confirm(has_gaps, "an abort between two chunks", "abort-running", "chunked-prefill")


def prompt_embeds(trial: Trial) -> None:
    """vLLM takes them only as torch saves them."""
    if not (shape := trial.alone(trial.prompt(_EMBEDDINGS)).shape):
        return
    code = "import sys, torch; torch.save(torch.randn(*map(int, sys.argv[1:])), sys.stdout.buffer)"
    command = [sys.executable, "-P", "-c", code, str(_EMBEDDINGS), str(shape[2])]
    tensor = subprocess.run(command, capture_output=True, check=True).stdout
    saved = trial.alone([], prompt_embeds=base64.b64encode(tensor).decode())
    saved.tokens = saved.token_ids or []  # Any ids may stand for them.
    trial.conditions.add("prompt-embeds")


@dataclass(frozen=True)
class Scenario:
    name: str
    play: Callable[[Trial], None]
    is_light: bool = False
    """Whether it is a part of the round that `--every` repeats."""
    is_open: bool = False
    """Whether the newest release still fails it."""
    risks: tuple[str, ...] = ()
    """The records of the bugs by which it may kill the engine."""
    is_optional: bool = False
    """Whether a server may rightly refuse its requests."""
    is_long: bool = False
    """Whether it takes too much of the load to be repeated for a few stray rows."""


_OF_DECODING = ("no-new-block", "draft-shape")
SCENARIOS = [
    Scenario("lengths", lengths),
    Scenario("crowd", crowd, is_light=True),
    Scenario("changed-token", changed_token, is_light=True),
    Scenario("many-files", many_files),
    Scenario("late-arrival", late_arrival, is_light=True, risks=_OF_DECODING),
    Scenario("prefix-hit", prefix_hit, is_light=True),
    Scenario("repeated-block", repeated_block),
    Scenario("replicas", replicas, is_light=True),
    Scenario("streaming", streaming, risks=_OF_DECODING),
    Scenario("output-rows", output_rows, risks=_OF_DECODING, is_optional=True),
    Scenario("chat", chat, is_optional=True),
    Scenario("disconnect", disconnect, risks=_OF_DECODING),
    Scenario("two-completions", two_completions, is_open=True),
    Scenario("two-prompts", two_prompts, is_open=True),
    Scenario("stop-string", stop_string, is_open=True, risks=_OF_DECODING),
    Scenario(
        "prompt-embeds",
        prompt_embeds,
        is_open=True,
        is_optional=True,
        risks=("embeddings-kill-v1",),
    ),
    Scenario("early-disconnect", early_disconnect, is_open=True, risks=("abort-before-schedule",)),
    Scenario("length-limit", length_limit, risks=_OF_DECODING, is_long=True),
    Scenario("long-prompt", long_prompt, is_long=True),
]
