"""Decides who is responsible for an exception: vLLM, a patch, the harness or the machine."""

import errno
import functools
import itertools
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
    NoConfigError,
    PatchError,
    ReferenceRunError,
    RefusedError,
    ServerError,
    StorageError,
    UnsupportedError,
)
from .refusals import refusal_in, refuses_connector_settings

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
    """Return True if the file belongs to vLLM, a plugin or a patch."""
    return _author(filename) in ("vllm", "patch")


def is_plugin(filename: str) -> bool:
    """Return True if the file belongs to a connector or another plugin from outside vLLM."""
    return Role.INSTALLED_PLUGIN in roles_of(filename)


@functools.lru_cache(maxsize=1024)
def place(filename: str, line: int | None) -> str:
    """Return `file:line`, with a package-relative path for vLLM, ehs-repro and plugins.

    Any other file is shown by its name alone.
    """
    path = Path(filename)
    if root := package_root(filename, "ehs_repro") or package_root(filename, "vllm"):
        return f"{path.relative_to(root.parent)}:{line}"
    if is_plugin(filename):
        folders = [*itertools.takewhile(lambda each: is_plugin(str(each)), path.parents)]
        return f"{path.relative_to((folders or [path])[-1].parent)}:{line}"
    return f"{path.name}:{line}"


def _author(filename: str) -> Owner | None:
    """Return who is responsible for the code in a file.

    Return None for libraries and for wrappers that only pass a call on, whose caller is
    responsible. A plugin, such as a connector, is under test together with vLLM, so its code counts
    as vLLM's: an exception in it fails the case, and is located at the plugin's line.
    """
    if Role.PATCH in roles_of(filename):
        return "patch"
    if is_plugin(filename):
        return "vllm"
    return None if only_relays(filename) else _AUTHORS.get(origin_of(filename))


def _owner(error: BaseException) -> Owner:
    """Return who is responsible for an exception, such as vLLM, a patch, ehs-repro or the machine.

    The exception's type and message are tried first. Otherwise the innermost frame in the code of
    vLLM, a patch or ehs-repro decides, and the default is vLLM.
    """
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, StorageError):
        return "storage"
    if _SHORTAGE.search(str(error)):
        return "machine"
    if refuses_connector_settings(error):
        return "bad-input"
    if known := [owner for kind, owner in _OWNERS.items() if isinstance(error, kind)]:
        return known[0]
    innermost = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][-1:]
    is_bad_call = isinstance(error, TypeError) and any(map(is_wrapper_call, innermost))
    if is_bad_call and not missing_implementation(error):
        return "harness"  # A wrapper installed by `around` does not accept vLLM's arguments.
    if is_virtual_gpu_error(error):
        return "virtual-gpu"
    return next(filter(None, (_author(frame.filename) for frame in reversed(frames))), "vllm")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception and then each exception in its `__cause__` chain."""
    while error:
        yield error
        error = error.__cause__


def text_of(error: BaseException) -> str:
    """Return the exception's message as one line of at most 500 characters."""
    message = str(error)
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        message = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
    return " ".join(message.replace("Value error, ", "").split())[:500]


def _frame_to_report(frames: traceback.StackSummary, owner: Owner) -> traceback.FrameSummary:
    """Return the traceback frame to report as the exception's source.

    That is the innermost frame in the code of `owner`, the party responsible, such as vLLM or a
    patch. If there is none, it is the innermost frame that is not a pass-through wrapper.
    """
    owners = [frame for frame in frames if _author(frame.filename) == owner]
    deciding = [frame for frame in frames if not only_relays(frame.filename)]
    return (owners or deciding or frames)[-1]


def describe(error: BaseException) -> Raised:
    """Convert an exception to a `Raised` event that says who is responsible.

    vLLM wraps the exceptions that it catches, so this describes the first exception in the
    `__cause__` chain for which vLLM is not responsible, if there is one.
    """
    if isinstance(error, ReferenceRunError):
        return error.raised
    error = next((link for link in _chain(error) if _owner(link) != "vllm"), error)
    owner, frames = _owner(error), traceback.extract_tb(error.__traceback__)
    frame = _frame_to_report(frames, owner)
    return Raised(
        owner=owner,
        error=type(error).__name__,
        text=text_of(error),
        source=place(frame.filename, frame.lineno),
        function=frame.name,
        refusal=refusal_in(error) if owner == "vllm" and not is_plugin(frame.filename) else None,
        feature=error.feature if isinstance(error, UnsupportedError) else None,
        keys=error.keys if isinstance(error, RefusedError) else [],
        missing=_missing(error, owner),
    )


def describe_harness_error(error: BaseException) -> Raised:
    """Convert an exception to a `Raised` event. Blame ehs-repro wherever vLLM would be blamed.

    Use this for work that does not test vLLM.
    """
    raised = describe(error)
    if raised.owner in ("vllm", "storage"):
        return raised.changed(owner="harness")
    return raised


def _missing(error: BaseException, owner: Owner) -> str | None:
    """Return the name whose absence caused the exception, or None if that was not the cause.

    The name is that of an unknown model architecture, of something that the virtual GPU does not
    implement, or of a vLLM symbol that ehs-repro or a patch expected. `owner` is who is responsible
    for the exception.
    """
    if isinstance(error, UnknownArchitectureError):
        return error.missing
    if owner == "virtual-gpu":
        return missing_implementation(error)
    if owner in ("harness", "patch"):
        return next(filter(None, map(missing_name, _chain(error))), None)
    return None
