"""Decides whether an exception comes from a limit of the virtual GPU, and names what is missing.

The frame that raised is not enough to decide. vLLM's own code raises when it passes a new argument
to the virtual GPU's version of a function, or uses a None that a stub returned.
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
REJECTED_BY_TRITON = re.compile(
    "must be a power of 2|arange's end argument|cannot be block type if pointer"
    "|Cannot broadcast, |Cannot make_shape_compatible|cannot change total number of elements"
)
"""Messages from the checks of shapes that Triton's interpreter shares with its compiler."""
_UNSUPPORTED_ON_CPU = re.compile(r"not implemented for '|with arguments from the 'CPU' backend")


def is_virtual_gpu_error(error: BaseException) -> bool:
    """Return True if the same code might not have raised this error on a real GPU.

    That is so if the error comes from a missing CPU implementation, the absent CUDA driver, the CPU
    implementation of a kernel, or the Triton interpreter.
    """
    if missing_implementation(error) or _NEEDS_A_GPU.search(str(error)):
        return True
    if isinstance(error, CudaError) or REJECTED_BY_TRITON.search(str(error)):
        return False
    frames = traceback.extract_tb(error.__traceback__)
    roles = {role for frame in frames for role in roles_of(frame.filename)}
    # An assertion or an unassigned variable in a Triton kernel's source would fail on a real GPU
    # too. Any other error under the Triton interpreter may be a fault of the interpreter.
    asserted = isinstance(error, AssertionError) and "assert" in frames[-1].name
    is_in_interpreter = Role.INTERPRETER in roles_of(frames[-1].filename) if frames else False
    is_kernels_own = asserted or (isinstance(error, UnboundLocalError) and not is_in_interpreter)
    if Role.KERNEL in roles or (Role.INTERPRETER in roles and not is_kernels_own):
        return True
    return bool(Role.DEVICE in roles and _UNSUPPORTED_ON_CPU.search(str(error)))


def missing_implementation(error: BaseException) -> str | None:
    """Return the name of the kernel, package or call whose missing CPU version caused `error`.

    Return None if `error` has any other cause.
    """
    if isinstance(error, NoStandInError):
        return error.missing
    if isinstance(error, ImportError):
        module = error.name or ""
        if provided_modules.intersection((module, module.partition(".")[0])):
            return missing_name(error)
    if found := _ABSENT_PACKAGE.search(str(error)):
        return f"{found[1]}, for {_last_public_function(error)}"
    if isinstance(error, TypeError) and (found := _WRONG_CALL.match(str(error))):
        return f"this call of {found[1]}" if found[1] in _virtual_gpu_function_names() else None
    if isinstance(error, (AttributeError, TypeError)) and "'NoneType'" in str(error):
        return _result_that_was_none(error)
    return None


def missing_name(error: BaseException) -> str | None:
    """Return the dotted name of the module or attribute that `error` reports missing, or None."""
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
    """Return the name of the innermost public function in the traceback, for use in a message.

    If the traceback has only private functions and module-level code, return the words "an import".
    """
    names = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
    return next((name for name in reversed(names) if name[0].isalpha()), "an import")


def _qualified_names(node: ast.AST, prefix: str = "") -> Iterator[str]:
    """Yield the `__qualname__` of every function and lambda that is defined under `node`."""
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
def _virtual_gpu_function_names() -> set[str]:
    """Return the qualified names of all functions in the virtual GPU's source.

    A call with the wrong arguments raises TypeError before the callee has a frame. The function
    name in the message is then the only way to see whose function was called.
    """
    sources = Path(__file__).parent.rglob("*.py")
    return {name for path in sources for name in _qualified_names(ast.parse(path.read_bytes()))}


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """Evaluate a name or an attribute chain in `frame`. Return None for other expressions.

    For a subscript such as `kernel[grid]`, return the value of `kernel`.
    """
    match node:
        case ast.Name():
            return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
        case ast.Attribute():
            return getattr(_value_of(node.value, frame), node.attr, None)
        case ast.Subscript():  # This is `kernel[grid]`, the launch of a Triton kernel.
            return _value_of(node.value, frame)
    return None


def _is_virtual_gpu_function(function: Any) -> bool:
    """Return True if `function` belongs to the virtual GPU or to Triton's runtime."""
    # A wrapper made by `around` counts as the vLLM function that it wraps.
    if "original" in getattr(function, "__dict__", ()):
        return False
    module = getattr(function, "__module__", None) or ""
    filename = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.startswith("triton.runtime") or origin_of(filename) is Origin.VIRTUAL_GPU


def _result_that_was_none(error: BaseException) -> str | None:
    """Return "the result of NAME" if the failing line used a None that the virtual GPU returned.

    This searches the function that raised for an assignment `variable = NAME(...)`, where NAME is a
    function of the virtual GPU or a Triton kernel, `variable` is None, and the failing line
    mentions `variable`. Return None if there is no such assignment.
    """
    with suppress(OSError, SyntaxError, ValueError):
        *_, (frame, line) = traceback.walk_tb(error.__traceback__)
        lines, first = inspect.getsourcelines(frame)
        used = set(re.findall(r"\w+", lines[line - max(first, 1)]))
        for node in ast.walk(ast.parse(textwrap.dedent("".join(lines)))):
            match node:
                case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(func=called)):
                    is_none = name in used and frame.f_locals.get(name, ...) is None
                    if is_none and _is_virtual_gpu_function(_value_of(called, frame)):
                        return f"the result of {ast.unparse(called)}"
    return None
