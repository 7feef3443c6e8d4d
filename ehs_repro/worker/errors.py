"""The errors that the worker raises itself. `blame` turns each into the cause of a result."""

from ..errors import InputError
from ..formats.events import Raised


class UnsupportedError(Exception):
    """The target lacks a feature that the case needs. A patch may raise it too."""

    def __init__(self, message: str, feature: str | None = None) -> None:
        super().__init__(message)
        self.feature = feature


class ServerError(Exception):
    """The server ended, or answered with an error. Its own log says why."""


class PatchError(Exception):
    """A patch could not be applied, which says nothing about vLLM."""


class RefusedError(InputError):
    """vLLM refuses a setting of the case."""

    def __init__(self, message: str, keys: list[str]) -> None:
        super().__init__(message)
        self.keys = keys


class StorageError(OSError):
    """The failure of the storage that a case asks for."""


class CannotBuildError(Exception):
    """There is no reference to hold vLLM to, which says nothing about vLLM."""


class NoConfigError(CannotBuildError):
    """Transformers does not know the architecture, and remote code is never run."""


class FailedAloneError(CannotBuildError):
    """vLLM raised as the reference, and so with no extraction."""

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised)
        text = f"vLLM cannot run the shrunk model even without extraction: {raised.message}"
        is_vllms = raised.owner == "vllm"
        self.raised = raised.changed(**({"owner": "reference", "text": text} if is_vllms else {}))
