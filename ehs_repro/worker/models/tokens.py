"""The tokens of each prompt, and those that a weightless model must generate."""

from typing import Any

from ...cases import Request

VOCAB_SIZE = 1000
PADDING_TOKEN = 0  # What vLLM's padding rows hold at first. No prompt or output uses it.
HIGH_IDS_START = 69_000
_PRIME = 997


def next_token(token: Any, position: Any, echoes: bool = False) -> Any:
    """The token after `token` at `position`, for ints and tensors alike.

    It repeats at every third position, which is when extraction's draft is accepted.
    """
    if echoes:
        return token
    fresh = 1 + (token + 1 + position % 500) % _PRIME
    return fresh + (token - fresh) * (position % 3 == 0)


def stop_token(output: list[int]) -> int:
    """One that the right output reaches, and before its end if it can."""
    return output[(len(output) - 1) // 2]


def make_prompts(requests: list[Request], first_serial: int, echoes: bool) -> list[list[int]]:
    """Outside what they share or repeat, no two in a set of 997 have a token in the same place.

    The sets follow the serial numbers. No two of 990,000 start with the same two tokens,
    unless they echo.
    """
    prompts: list[list[int]] = []
    for serial, request in enumerate(requests, first_serial):
        # One repeated token is what gives an n-gram drafter drafts.
        stride = 0 if echoes else 1 + (10 + serial // _PRIME) % (_PRIME - 1)
        own = [1 + (9 + 190 * serial + stride * at) % _PRIME for at in range(request.prompt_len)]
        if shared := request.shares_prefix:
            own[: shared.tokens] = prompts[shared.request][: shared.tokens]
        if repeated := request.repeats:
            span = slice(repeated.start, repeated.start + repeated.tokens)
            own[span] = prompts[repeated.request][span]
        prompts.append(own)
    return prompts
