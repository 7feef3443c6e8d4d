"""Exceptions that the worker raises.

The `blame` package uses an exception's type to decide who is responsible for it: vLLM, the user's
input, a patch or ehs-repro.
"""

from ..errors import InputError
from ..formats.events import Raised


class UnsupportedError(Exception):
    """The vLLM under test, or the hardware, does not support something that the case needs.

    The case is skipped. A patch may also raise this error. `feature` is the missing feature's name
    in cases/records/skips.toml, the list of which releases do not have which features.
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
    """A simulated full disk or permission error, injected when a case sets its `storage` key."""


class CannotBuildError(Exception):
    """The reference, which computes the expected hidden states, could not be built or run.

    There is then nothing to compare vLLM's output with.
    """


class NoConfigError(CannotBuildError):
    """Transformers has no config class for the architecture, so the model cannot be built.

    The harness never runs a model's remote code to get one.
    """


class ReferenceRunError(CannotBuildError):
    """vLLM raised an exception while it computed the expected values, with extraction turned off.

    The failure is therefore not an extraction bug. `raised` describes the exception. If it came
    from vLLM's code, its owner is changed to "reference", so that the case ends as an error and not
    as a failure of vLLM.
    """

    def __init__(self, raised: Raised) -> None:
        super().__init__(raised)
        text = f"vLLM cannot run the scaled-down model even without extraction: {raised.message}"
        self.raised = (
            raised.changed(owner="reference", text=text) if raised.owner == "vllm" else raised
        )
