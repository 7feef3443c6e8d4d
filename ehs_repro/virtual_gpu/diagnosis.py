"""Tells from an exception whether it shows a limit of the virtual GPU, and what is missing.

The frame that raises may well be vLLM's: it calls a stand-in with a new argument, or uses a
None that a stand-in gave it.
"""

import ast
import functools
import inspect
import re
import sys
import textwrap
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from .errors import CudaError, NoStandInError, RenamedError
from .origins import Origin, Role, origin_of, roles_of
from .stubs import HIDDEN_PACKAGES, provided_modules

_WRONG_CALL = re.compile(r"([\w.<>]+)\(\) (?:got|takes|missing) ")
_PACKAGE_NAMES = "|".join([*map(re.escape, HIDDEN_PACKAGES), "deep_?gemm"])
_ABSENT_PACKAGE = re.compile(
    rf"(?i)\b({_PACKAGE_NAMES})\b.*\b(not installed|not available|unavailable|halted)"
)
_NO_SUCH_NAME = re.compile(r"cannot import name '(\w+)'")
_NEEDS_A_GPU = re.compile(
    r"CUDA driver|NVIDIA driver|libcuda|undefined symbol: cu"
    r"|halted; None in sys\.modules|use --full"
)
_LACKING_ON_CPU = re.compile(r"not implemented for '|with arguments from the 'CPU' backend")


def is_virtual_gpu_error(error: BaseException) -> bool:
    """Return True if the same code might not have raised this error on a real GPU."""
    if missing_implementation(error) or _NEEDS_A_GPU.search(str(error)):
        return True
    if isinstance(error, CudaError):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    inside = {role for frame in frames for role in roles_of(frame.filename)}
    # A kernel's own assertion fails on a GPU too. Any other error may be the interpreter's.
    asserted = isinstance(error, AssertionError) and "assert" in frames[-1].name
    if Role.KERNEL in inside or (Role.INTERPRETER in inside and not asserted):
        return True
    return bool(Role.DEVICE in inside and _LACKING_ON_CPU.search(str(error)))


def missing_implementation(error: BaseException) -> str | None:
    """What the virtual GPU was asked for and does not have, if that is what this error is."""
    if isinstance(error, NoStandInError):
        return error.missing
    if isinstance(error, ImportError):
        module = error.name or ""
        if provided_modules.intersection((module, module.partition(".")[0])):
            return missing_name(error)
    if found := _ABSENT_PACKAGE.search(str(error)):
        return f"{found[1]}, for {_last_public_function(error)}"
    if isinstance(error, TypeError) and (found := _WRONG_CALL.match(str(error))):
        return f"this call of {found[1]}" if found[1] in _our_functions() else None
    if isinstance(error, (AttributeError, TypeError)) and "'NoneType'" in str(error):
        return _result_that_was_none(error)
    return None


def missing_name(error: BaseException) -> str | None:
    """The module or attribute that this error says is not there."""
    if isinstance(error, RenamedError):
        return error.missing
    if isinstance(error, ImportError) and error.name:
        found = _NO_SUCH_NAME.match(str(error))
        return f"{error.name}.{found[1]}" if found else error.name
    if isinstance(error, AttributeError) and error.name and error.obj is not None:
        owner = error.obj if isinstance(error.obj, (type, ModuleType)) else type(error.obj)
        return f"{owner.__name__}.{error.name}"
    return None


def _last_public_function(error: BaseException) -> str:
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return next((name for name in reversed(names) if name[0].isalpha()), "an import")


def _qualified_names(node: ast.AST, prefix: str = "") -> Iterator[str]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield from _qualified_names(child, f"{prefix}{child.name}.")
        elif isinstance(child, ast.FunctionDef):
            yield prefix + child.name
            yield from _qualified_names(child, f"{prefix}{child.name}.<locals>.")
        elif isinstance(child, ast.Lambda):
            yield f"{prefix}<lambda>"
        else:
            yield from _qualified_names(child, prefix)


@functools.cache
def _our_functions() -> set[str]:
    """A call that does not bind leaves no frame, so only its name tells whose function it was."""
    sources = Path(__file__).parent.rglob("*.py")
    return {name for path in sources for name in _qualified_names(ast.parse(path.read_bytes()))}


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    match node:
        case ast.Name():
            return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
        case ast.Attribute():
            return getattr(_value_of(node.value, frame), node.attr, None)
        case ast.Subscript():  # A Triton kernel with its grid.
            return _value_of(node.value, frame)
    return None


def _is_a_stand_in(function: Any) -> bool:
    if "original" in getattr(function, "__dict__", ()):  # vLLM's own, wrapped by `around`.
        return False
    module = getattr(function, "__module__", None) or ""
    filename = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.startswith("triton.runtime") or origin_of(filename) is Origin.VIRTUAL_GPU


def _result_that_was_none(error: BaseException) -> str | None:
    """The stand-in whose result the line that raised has used, if it was None."""
    with suppress(OSError, SyntaxError, ValueError):
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        lines, first = inspect.getsourcelines(frame)
        used = set(re.findall(r"\w+", lines[line - max(first, 1)]))
        for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=called)):
                    is_none = name in used and frame.f_locals.get(name, ...) is None
                    if is_none and _is_a_stand_in(_value_of(called, frame)):
                        return f"the result of {ast.unparse(called)}"
    return None
