"""Exceptions that the worker raises. The `blame` package maps each to a result's cause."""

from ..errors import InputError
from ..formats.events import Raised


class UnsupportedError(Exception):
    """The vLLM under test, or the hardware, does not support something that the case needs.

    The case is skipped. A patch may also raise this error. `feature` is the feature's name in
    cases/records/skips.toml, if it has one.
    """

    def __init__(self, message: str, feature: str | None = None) -> None:
        super().__init__(message)
        self.feature = feature


class ServerError(Exception):
    """`vllm serve` exited or returned an error. The server's log has the reason."""


class PatchError(Exception):
    """A patch could not be applied, so the run says nothing about vLLM."""


class RefusedError(InputError):
    """vLLM rejected settings of the case. `keys` names them, as keys of the `engine` table."""

    def __init__(self, message: str, keys: list[str]) -> None:
        super().__init__(message)
        self.keys = keys


class StorageError(OSError):
    """The write failure that is injected when a case sets `storage`."""


class CannotBuildError(Exception):
    """The reference could not be built, so there is nothing to compare vLLM's output with."""


class NoConfigError(CannotBuildError):
    """Transformers does not know the architecture, and the harness never runs remote code."""


class ReferenceRunError(CannotBuildError):
    """vLLM raised an exception while it ran as the reference, with extraction turned off.

    The failure is therefore not an extraction bug. `raised` describes the exception, and attributes
    it to the reference if it came from vLLM's code.
    """

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised)
        text = f"vLLM cannot run the scaled-down model even without extraction: {raised.message}"
        is_from_vllm = raised.owner == "vllm"
        self.raised = raised.changed(
            **({"owner": "reference", "text": text} if is_from_vllm else {})
        )
