"""The exit statuses, and the errors that end a command with a message."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3
    BISECT_SKIP = 125
    BISECT_ABORT = 128
    INTERRUPTED = 130


class InputError(Exception):
    """Its message is shown as it is, with no traceback, and the exit status is 2."""


class WillNotStartError(InputError):
    """vLLM refuses a user's arguments, connector or model."""

    def __init__(self, message: str, is_of_the_class: bool = False) -> None:
        super().__init__(message)
        self.is_of_the_class = is_of_the_class


class UnknownArchitectureError(InputError):
    def __init__(self, name: str, hint: str) -> None:
        super().__init__(f"Neither vLLM nor Transformers has an architecture {name!r}.{hint}")
        self.missing = name


class NoVerdictError(Exception):
    """The harness could not go on. Its message is shown as it is, and the exit status is 3."""


def did_you_mean(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name[:200], sorted(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
