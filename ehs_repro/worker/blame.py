"""Whose fault an exception is: vLLM's, a patch's, the harness's or the virtual GPU's."""

import functools
import importlib.util
import traceback
from pathlib import Path

from pydantic import ValidationError

from ..errors import InputError
from ..events import Owner, Raised
from ..virtual_gpu.errors import NoStandInError
from .compat.releases import UnsupportedError, refusal_in

_PACKAGE = Path(__file__).parents[1]
# These only pass on what vLLM asked for, so an error in them is the caller's.
_PASSING_THROUGH = (_PACKAGE / "virtual_gpu", _PACKAGE / "worker/observers/write_tracker.py")


class PatchError(Exception):
    """A patch could not be applied, which says nothing about vLLM."""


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


def _is_harness(filename: str) -> bool:
    path = Path(filename)
    return path.is_relative_to(_PACKAGE) and path.parent.name != "patches"


def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    for package in (_vllm(), _PACKAGE):
        if path.is_relative_to(package):
            return f"{path.relative_to(package.parent)}:{line}"
    return f"{path.name}:{line}"


def describe(error: BaseException) -> Raised:
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name != "noting_replay"]
    # The innermost frame that made a decision of its own.
    frame = next(frame for frame in reversed(frames) if not is_machinery(frame.filename))
    said = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error)
    owners: dict[type, Owner] = {
        UnsupportedError: "unsupported",
        InputError: "input",
        PatchError: "patch",
        NoStandInError: "virtual-gpu",
    }
    by_place: Owner = "harness" if _is_harness(frame.filename) else "vllm"
    return Raised(
        owner=next((owner for kind, owner in owners.items() if isinstance(error, kind)), by_place),
        error=type(error).__name__,
        text=" ".join(said.removeprefix("Value error, ").split())[:500],
        source=place(frame.filename, frame.lineno),
        refusal=refusal_in(error),
    )
