"""Whose fault an exception is: vLLM's, a patch's, ours or the machine's."""

import errno
import functools
import importlib.util
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError

from ..errors import InputError, UnknownArchitectureError
from ..formats.events import Owner, Raised
from ..virtual_gpu.errors import CudaError, NoStandInError, RenamedError
from . import gaps
from .compat.releases import UnsupportedError, refusal_in
from .compat.server import ServerError
from .models.architectures.blueprint import CannotBuildError, FailedAloneError, NoConfigError

_PACKAGE = Path(__file__).parents[1]
_VIRTUAL_GPU = _PACKAGE / "virtual_gpu"
# These only pass on what vLLM asked for, so an error in them is the caller's.
_PASSING_THROUGH = (
    _VIRTUAL_GPU,
    *(_PACKAGE / "worker/observers" / name for name in ("write_tracker.py", "replays.py")),
    _PACKAGE / "worker/drivers/late_writers.py",
    _PACKAGE / "worker/compat/server.py",
)
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_SHORTAGE = re.compile(
    "|".join([*map(os.strerror, _SHORTAGES), "can't allocate memory", "can't start new thread"])
)
_NEEDS_A_GPU = re.compile(
    r"CUDA driver|NVIDIA driver|libcuda|undefined symbol: cu"
    r"|halted; None in sys\.modules|use --full"
)
_LACKING_ON_CPU = re.compile(r"not implemented for '|with arguments from the 'CPU' backend")

patch_files: set[str] = set()
"""Those that have been applied in this process."""


class PatchError(Exception):
    """A patch could not be applied, which says nothing about vLLM."""


class RefusedError(InputError):
    """vLLM refuses a setting of the case."""

    def __init__(self, message: str, keys: list[str]) -> None:
        super().__init__(message)
        self.keys = keys


class StorageError(OSError):
    """The failure of the storage that a case asks for."""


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


@functools.cache
def _vllm() -> Path:
    spec = importlib.util.find_spec("vllm")
    assert spec and spec.origin
    return Path(spec.origin).parent


@functools.cache
def is_machinery(filename: str) -> bool:
    path = Path(filename)
    if any(path.is_relative_to(part) for part in _PASSING_THROUGH):
        return True
    if path.is_relative_to(_vllm()) or path.is_relative_to(_PACKAGE):
        return False
    standard = path.is_relative_to(Path(traceback.__file__).parent)
    return standard or not path.is_absolute() or bool({"torch", "triton", "numpy"} & {*path.parts})


def is_under_test(filename: str) -> bool:
    return _author(filename) in ("vllm", "patch")


@functools.lru_cache(maxsize=1024)
def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    for package in (_vllm(), _PACKAGE):
        if path.is_relative_to(package):
            return f"{path.relative_to(package.parent)}:{line}"
    return f"{path.name}:{line}"


def _author(filename: str) -> Owner | None:
    """None for a library, which does what it is told."""
    if filename in patch_files:
        return "patch"
    if is_machinery(filename):
        return None
    folders: dict[Path, Owner] = {_vllm(): "vllm", _PACKAGE: "harness"}
    return next((who for top, who in folders.items() if Path(filename).is_relative_to(top)), None)


def _is_the_virtual_gpus(error: BaseException, frames: traceback.StackSummary) -> bool:
    if isinstance(error, CudaError):
        return False
    inside = {
        Path(frame.filename).relative_to(_VIRTUAL_GPU).parts[0]
        for frame in frames
        if Path(frame.filename).is_relative_to(_VIRTUAL_GPU)
    }
    # A kernel's own assertion fails on a GPU too. Any other error may be the interpreter's.
    asserted = isinstance(error, AssertionError) and "assert" in frames[-1].name
    if "kernels" in inside or ("triton" in inside and not asserted):
        return True
    return bool("cuda" in inside and _LACKING_ON_CPU.search(str(error)))


def _owner(error: BaseException) -> Owner:
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, StorageError):
        return "storage"
    if _SHORTAGE.search(str(error)):
        return "machine"
    if known := [owner for kind, owner in _OWNERS.items() if isinstance(error, kind)]:
        return known[0]
    if gaps.missing_stand_in(error):
        return "virtual-gpu"
    if isinstance(error, TypeError) and frames[-1].name == "passing_through":
        return "harness"  # A wrapper from `around` does not take what vLLM now passes.
    if _NEEDS_A_GPU.search(str(error)) or _is_the_virtual_gpus(error, frames):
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
    deciding = [frame for frame in frames if not is_machinery(frame.filename)]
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
        return raised.model_copy(update={"owner": "harness"})
    return raised


def _missing(error: BaseException, owner: Owner) -> str | None:
    if isinstance(error, UnknownArchitectureError):
        return error.missing
    if owner == "virtual-gpu":
        return gaps.missing_stand_in(error)
    if owner in ("harness", "patch"):
        return next(filter(None, map(gaps.missing_name, _chain(error))), None)
    return None
