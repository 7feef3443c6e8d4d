"""Builds the version of a Triton kernel that runs directly on NumPy, and the helpers it calls."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ...fast_paths import uses_fast_path
from .. import language
from . import accesses, arithmetic
from .rewriting import NAMESPACE, Transformer, UnsupportedSyntaxError
from .values import as_assigned, as_condition, call_interpreter, kind_of, to_numpy, to_triton

Function = Callable[..., Any]
_OPERATORS: dict[str, Function] = arithmetic.OPERATORS | {
    "USub": functools.partial(call_interpreter, operator.neg),
    "Invert": functools.partial(call_interpreter, operator.invert),
}
# Before NumPy 2, the type of a result depended on a scalar operand's value, unlike in Triton.
_PROMOTES_AS_TRITON = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
_signatures: dict[str, inspect.Signature] = {}


@functools.cache
def rewritten(source: Function) -> Function | None:
    """Return the Triton kernel function `source`, rewritten to run directly on NumPy values.

    Return None if the interpreter must run it, for example because it uses unsupported syntax.
    """
    is_usable = _PROMOTES_AS_TRITON and uses_fast_path("triton-direct")
    if not is_usable or source.__module__.startswith("triton."):
        return None
    rewriter = interpreter.FunctionRewriter(source)
    rewriter.ast_transformer = Transformer(source, _OPERATORS, _signatures)
    try:
        function = rewriter.rewrite_ast()
    except UnsupportedSyntaxError:
        return None
    return None if function is source else function


def _float(value: Any) -> float:
    return float(to_triton(value))


def direct_callee(function: Any) -> Function:
    """Return a version of `function`, which a kernel calls, that takes and returns NumPy values.

    A `@triton.jit` function is rewritten if possible. Otherwise the arguments are converted to
    Triton tensors, and the result back to NumPy.
    """
    if function is float:
        return _float
    if type(function) is interpreter.InterpretedFunction and (version := rewritten(function.fn)):
        return version
    return functools.partial(call_interpreter, function)


def _typed_range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Iterate like `range` in a Triton kernel, yielding NumPy scalars of the loop variable's type.

    `hints` are the keyword arguments of `tl.range`.
    """
    kinds = {kind_of(bound) if type(bound) is not np.ndarray else None for bound in bounds}
    if not hints and kinds <= {int, np.int32, np.int64}:
        return map(np.int64 if np.int64 in kinds else np.int32, range(*bounds))
    return map(to_numpy, call_interpreter(language.typed_range, *bounds, **hints))


def _grid_rule(field: str) -> Function:
    """Return an implementation of `tl.program_id` or `tl.num_programs` that gives NumPy scalars.

    `field` is the interpreter's attribute to read: "grid_idx" or "grid_dim".
    """
    builder = interpreter.interpreter_builder
    return lambda axis: np.int32(getattr(builder, field)[axis]) if type(axis) is int else None


def _with_fallback(rule: Function, original: Function) -> Function:
    """Return a function that tries `rule`, the NumPy implementation of a `tl.*` function.

    If `rule` returns None, the function calls Triton's `original` in the interpreter.
    """

    def version(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return call_interpreter(original, *args, **kwargs) if result is None else result

    return version


def install() -> None:
    """Make the NumPy helpers available, as the global `_direct`, to the kernels rewritten for them.

    Call this after every other patch to `triton.language`, because the fallbacks are bound here.
    """
    rules = arithmetic.FUNCTIONS | {
        "load": accesses.load,
        "store": accesses.store,
        "program_id": _grid_rule("grid_idx"),
        "num_programs": _grid_rule("grid_dim"),
    }
    _signatures.update({name: inspect.signature(rule) for name, rule in rules.items()})
    versions = {f"tl_{name}": _with_fallback(r, getattr(tl, name)) for name, r in rules.items()}
    helpers = (
        as_assigned,
        to_numpy,
        to_triton,
        call_interpreter,
        as_condition,
        direct_callee,
        arithmetic.to,
    )
    # `rewriting.py` refers to these helpers by name, in strings.
    named = {each.__name__: each for each in helpers} | {"typed_range": _typed_range}
    # A rewritten kernel is given the interpreter's globals, so it finds the namespace there.
    setattr(interpreter, NAMESPACE, SimpleNamespace(**named, **versions, **_OPERATORS))
