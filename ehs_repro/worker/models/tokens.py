"""Generates the prompts' tokens, and defines the tokens that a weightless model must generate."""

from typing import Any

from ...cases import Request

VOCAB_SIZE = 1000
PADDING_TOKEN = 0  # vLLM's padding rows initially hold this token. No prompt or output uses it.
HIGH_IDS_START = 69_000
_PRIME = 997


def next_token(token: Any, position: Any, echoes: bool = False) -> Any:
    """Return the token that a weightless test model generates after `token` at `position`.

    The arguments may be ints or tensors. The result is `token` itself if `position` is a multiple
    of 3 or `echoes` is set, and otherwise a different token. vLLM's hidden-state extraction always
    drafts a repeat of the last token, so the repeats make it accept some drafts.
    """
    if echoes:
        return token
    fresh = 1 + (token + 1 + position % 500) % _PRIME
    return fresh + (token - fresh) * (position % 3 == 0)


def stop_token(output: list[int]) -> int:
    """Return a token from the middle of the expected `output`, for a request to stop at."""
    return output[(len(output) - 1) // 2]


def make_prompts(requests: list[Request], first_serial: int, echoes: bool) -> list[list[int]]:
    """Return a distinct prompt for each request, determined by the request's serial number.

    Serial numbers count up from `first_serial`, and are grouped in consecutive sets of 997. Within
    a set, no two prompts have the same token at the same position, except where a request asks to
    share or repeat tokens. Among 990,000 prompts no two start with the same two tokens, unless
    `echoes` is set, which makes each prompt one repeated token.
    """
    prompts: list[list[int]] = []
    for serial, request in enumerate(requests, first_serial):
        # With `echoes` the prompt is one repeated token, so that an n-gram drafter finds matches.
        stride = 0 if echoes else 1 + (10 + serial // _PRIME) % (_PRIME - 1)
        own = [1 + (9 + 190 * serial + stride * at) % _PRIME for at in range(request.prompt_len)]
        if shared := request.shares_prefix:
            own[: shared.tokens] = prompts[shared.request][: shared.tokens]
        if repeated := request.repeats:
            span = slice(repeated.start, repeated.start + repeated.tokens)
            own[span] = prompts[repeated.request][span]
        prompts.append(own)
    return prompts
