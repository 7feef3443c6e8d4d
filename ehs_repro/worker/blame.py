"""Whose code a stack frame is: vLLM's, a patch's, the harness's, or mere machinery."""

import functools
import traceback
from pathlib import Path

import vllm

_PACKAGE = Path(__file__).parents[1]
_VLLM = Path(vllm.__file__).parent
# These only pass on what vLLM asked for, so an error in them is the caller's.
_PASSING_THROUGH = (_PACKAGE / "virtual_gpu", _PACKAGE / "worker/observers/write_tracker.py")


@functools.cache
def is_machinery(filename: str) -> bool:
    path = Path(filename)
    if any(path.is_relative_to(part) for part in _PASSING_THROUGH):
        return True
    if path.is_relative_to(_VLLM) or path.is_relative_to(_PACKAGE):
        return False
    standard = path.is_relative_to(Path(traceback.__file__).parent)
    return standard or not path.is_absolute() or bool({"torch", "triton", "numpy"} & {*path.parts})


def is_harness(filename: str) -> bool:
    path = Path(filename)
    return path.is_relative_to(_PACKAGE) and path.parent.name != "patches"


def place(filename: str, line: int | None) -> str:
    path = Path(filename)
    for package in (_VLLM, _PACKAGE):
        if path.is_relative_to(package):
            return f"{path.relative_to(package.parent)}:{line}"
    return f"{path.name}:{line}"


def culprit(error: BaseException) -> traceback.FrameSummary:
    """The innermost frame that made a decision of its own."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name != "passing_through"]
    return next(frame for frame in reversed(frames) if not is_machinery(frame.filename))
