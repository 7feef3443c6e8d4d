"""Whose fault an exception is: vLLM's, a patch's, ours or the machine's."""

import errno
import functools
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ...errors import InputError, UnknownArchitectureError
from ...formats.events import Owner, Raised
from ...virtual_gpu import (
    NoStandInError,
    Origin,
    RenamedError,
    Role,
    is_virtual_gpu_error,
    is_wrapper_call,
    missing_implementation,
    missing_name,
    only_relays,
    origin_of,
    package_root,
    roles_of,
)
from ..errors import (
    CannotBuildError,
    FailedAloneError,
    NoConfigError,
    PatchError,
    RefusedError,
    ServerError,
    StorageError,
    UnsupportedError,
)
from .refusals import refusal_in

_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGE = re.compile(
    "|".join([*map(os.strerror, _SHORTAGES), "can't allocate memory", "can't start new thread"])
)
_AUTHORS: dict[Origin, Owner] = {Origin.VLLM: "vllm", Origin.HARNESS: "harness"}


_OWNERS: dict[type, Owner] = {
    ServerError: "vllm",
    UnsupportedError: "not-applicable",
    InputError: "bad-input",
    PatchError: "patch",
    NoConfigError: "no-config",
    CannotBuildError: "reference",
    NoStandInError: "virtual-gpu",
    RenamedError: "harness",
    MemoryError: "machine",
}


def is_under_test(filename: str) -> bool:
    return _author(filename) in ("vllm", "patch")


@functools.lru_cache(maxsize=1024)
def place(filename: str, line: int | None) -> str:
    """Return `file:line`, with the path from the package on for vLLM's files and our own."""
    path = Path(filename)
    if root := package_root(filename, "ehs_repro") or package_root(filename, "vllm"):
        return f"{path.relative_to(root.parent)}:{line}"
    return f"{path.name}:{line}"


def _author(filename: str) -> Owner | None:
    """Return None for code that does what it is told."""
    if Role.PATCH in roles_of(filename):
        return "patch"
    return None if only_relays(filename) else _AUTHORS.get(origin_of(filename))


def _owner(error: BaseException) -> Owner:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, StorageError):
        return "storage"
    if _SHORTAGE.search(str(error)):
        return "machine"
    if known := [owner for kind, owner in _OWNERS.items() if isinstance(error, kind)]:
        return known[0]
    innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    is_bad_call = isinstance(error, TypeError) and any(map(is_wrapper_call, innermost))
    if is_bad_call and not missing_implementation(error):
        return "harness"  # A wrapper from `around` does not take what vLLM now passes.
    if is_virtual_gpu_error(error):
        return "virtual-gpu"
    return next(filter(None, (_author(frame.filename) for frame in reversed(frames))), "vllm")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def text_of(error: BaseException) -> str:
    said = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        said = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    return " ".join(said.replace("Value error, ", "").split())[:500]


def _telling_frame(frames: traceback.StackSummary, owner: Owner) -> traceback.FrameSummary:
    """The innermost that is the owner's, or else that is no mere machinery."""
    owners = [frame for frame in frames if _author(frame.filename) == owner]
    deciding = [frame for frame in frames if not only_relays(frame.filename)]
    return (owners or deciding or frames)[-1]


def describe(error: BaseException) -> Raised:
    """vLLM wraps what it catches, so a cause that is not its own is looked for beneath."""
    if isinstance(error, FailedAloneError):
        return error.raised
    error = next((link for link in _chain(error) if _owner(link) != "vllm"), error)
    owner, frames = _owner(error), traceback.extract_tb(error.__traceback__)
    frame = _telling_frame(frames, owner)
    return Raised(
        owner=owner,
        error=type(error).__name__,
        text=text_of(error),
        source=place(frame.filename, frame.lineno),
        function=frame.name,
        refusal=refusal_in(error) if owner == "vllm" else None,
        feature=error.feature if isinstance(error, UnsupportedError) else None,
        keys=error.keys if isinstance(error, RefusedError) else [],
        missing=_missing(error, owner),
    )


def describe_ours(error: BaseException) -> Raised:
    """As `describe`, for an error in work that is no test of vLLM, whichever frame raised."""
    raised = describe(error)
    if raised.owner in ("vllm", "storage"):
        return raised.changed(owner="harness")
    return raised


def _missing(error: BaseException, owner: Owner) -> str | None:
    if isinstance(error, UnknownArchitectureError):
        return error.missing
    if owner == "virtual-gpu":
        return missing_implementation(error)
    if owner in ("harness", "patch"):
        return next(filter(None, map(missing_name, _chain(error))), None)
    return None
