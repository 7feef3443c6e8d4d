"""The exit statuses, and the errors that end a command with a message."""

import difflib
from collections.abc import Iterable
from enum import IntEnum


class Exit(IntEnum):
    """The exit statuses of ehs-repro. The two BISECT values are for `git bisect run`."""

    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    NO_VERDICT = 3
    BISECT_SKIP = 125
    BISECT_ABORT = 128
    INTERRUPTED = 130


class InputError(Exception):
    """The user's input is wrong. The command prints the message, with no traceback, and exits 2."""


class WillNotStartError(InputError):
    """vLLM refuses to start with the user's arguments, connector or model.

    `is_architecture_refused` is True if vLLM does not support the model's architecture for this
    use. `check` then tries vLLM's Transformers backend.
    """

    def __init__(self, message: str, is_architecture_refused: bool = False) -> None:
        super().__init__(message)
        self.is_architecture_refused = is_architecture_refused


class SavesNothingError(Exception):
    """The user's server is meant to save hidden states, and its arguments show that it cannot."""


class UnknownArchitectureError(InputError):
    """Neither vLLM nor Transformers has a model class of the given name.

    `missing` holds that name. `hint` is appended to the message, to suggest a similar name.
    """

    def __init__(self, name: str, hint: str) -> None:
        super().__init__(f"Neither vLLM nor Transformers has an architecture {name!r}.{hint}")
        self.missing = name


class NoVerdictError(Exception):
    """ehs-repro cannot finish the test, so it cannot say whether vLLM is right or wrong.

    The command prints the message and exits 3.
    """


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean 'x'?" for the closest known name, or "" if no name is close."""
    nearest = difflib.get_close_matches(name[:200], sorted(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
