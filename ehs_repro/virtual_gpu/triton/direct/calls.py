"""What a rewritten kernel calls, and the rewritten kernels themselves."""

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
from .rewriting import NAMESPACE, NotFlatError, Transformer
from .values import assigned, bare, boxed, interpreted, kind_of, tested

Function = Callable[..., Any]
_OPERATORS: dict[str, Function] = arithmetic.OPERATORS | {
    "USub": functools.partial(interpreted, operator.neg),
    "Invert": functools.partial(interpreted, operator.invert),
}
# Before 2, the type of a result depended on a scalar's value.
_PROMOTES_AS_TRITON = np.lib.NumpyVersion(np.__version__) >= "2.0.0"
_signatures: dict[str, inspect.Signature] = {}


@functools.cache
def rewritten(source: Function) -> Function | None:
    """None for a kernel that is left to the interpreter."""
    is_usable = _PROMOTES_AS_TRITON and uses_fast_path("triton-direct")
    if not is_usable or source.__module__.startswith("triton."):
        return None
    rewriter = interpreter.FunctionRewriter(source)
    rewriter.ast_transformer = Transformer(source, _OPERATORS, _signatures)
    try:
        function = rewriter.rewrite_ast()
    except NotFlatError:
        return None
    return None if function is source else function


def _float(value: Any) -> float:
    return float(boxed(value))


def version_of(function: Any) -> Function:
    """The one that takes and gives bare values."""
    if function is float:
        return _float
    if type(function) is interpreter.InterpretedFunction and (version := rewritten(function.fn)):
        return version
    return functools.partial(interpreted, function)


def _typed_range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    kinds = {kind_of(bound) if type(bound) is not np.ndarray else None for bound in bounds}
    if not hints and kinds <= {int, np.int32, np.int64}:
        return map(np.int64 if np.int64 in kinds else np.int32, range(*bounds))
    return map(bare, interpreted(language.typed_range, *bounds, **hints))


def _of_the_grid(field: str) -> Function:
    builder = interpreter.interpreter_builder
    return lambda axis: np.int32(getattr(builder, field)[axis]) if type(axis) is int else None


def _where_it_applies(rule: Function, usual: Function) -> Function:
    def version(*args: Any, **kwargs: Any) -> Any:
        result = rule(*args, **kwargs)
        return interpreted(usual, *args, **kwargs) if result is None else result

    return version


def install() -> None:
    """Call it once the language has its final functions."""
    rules = arithmetic.FUNCTIONS | {
        "load": accesses.load,
        "store": accesses.store,
        "program_id": _of_the_grid("grid_idx"),
        "num_programs": _of_the_grid("grid_dim"),
    }
    _signatures.update({name: inspect.signature(rule) for name, rule in rules.items()})
    versions = {f"tl_{name}": _where_it_applies(r, getattr(tl, name)) for name, r in rules.items()}
    helpers = (assigned, bare, boxed, interpreted, tested, version_of, arithmetic.to)
    named = {each.__name__: each for each in helpers} | {"typed_range": _typed_range}
    # A rewritten kernel sees the interpreter's globals.
    setattr(interpreter, NAMESPACE, SimpleNamespace(**named, **versions, **_OPERATORS))
