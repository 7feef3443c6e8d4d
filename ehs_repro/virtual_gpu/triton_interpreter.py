"""Triton kernels, run by Triton's own interpreter.

Kept: each kernel's source, its pointer arithmetic and its place in a captured graph.
Dropped: parallelism. Programs run in grid order, so races between them do not show.
"""

import ast
import contextlib
import copy
import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import graphs
from .stand_in import replace, returning

_skip_conditions: list[Callable[[], bool]] = []


@contextlib.contextmanager
def skipping_launches(condition: Callable[[], bool]) -> Iterator[None]:
    """Do not run kernels while `condition` holds. A capture still records them."""
    _skip_conditions.append(condition)
    try:
        yield
    finally:
        _skip_conditions.pop()


def _record_launches(interpreter: Any) -> None:
    run = interpreter.GridExecutor.__call__

    def launch(executor: Any, *args: Any, **kwargs: Any) -> None:
        if graphs.is_capturing() or not any(skip() for skip in _skip_conditions):
            graphs.launch(functools.partial(run, executor, *args, **kwargs))

    replace(interpreter.GridExecutor, __call__=launch)


def _make_loop_variables_tensors(interpreter: Any) -> None:
    """A compiled kernel's loop variable is a tensor; the interpreter's is a plain int."""

    def visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        if isinstance(loop.target, ast.Name) and "static_range" not in ast.unparse(loop.iter):
            # The interpreter turns the value of every assignment into a tensor.
            rebind = ast.Assign([copy.copy(loop.target)], ast.Name(loop.target.id, ast.Load()))
            loop.body.insert(0, ast.copy_location(rebind, loop))
        return transformer.generic_visit(loop)

    replace(interpreter.ASTTransformer, visit_For=visit_for)


def _compute_bfloat16_as_float32(interpreter: Any) -> None:
    """The interpreter stores bfloat16 as uint16, and would do integer sums on it."""
    language, builder, handle = (
        interpreter.tl,
        interpreter.InterpreterBuilder,
        interpreter.TensorHandle,
    )
    cast, binary, dot = builder.cast_impl, builder.binary_op, builder.create_dot

    def widened(value: Any) -> Any:
        if value.dtype.scalar.name != "bf16":
            return value
        return handle((value.data.astype(np.uint32) << 16).view(np.float32), language.float32)

    def narrowed(data: Any) -> Any:
        bits = np.asarray(data, dtype=np.float32).view(np.uint32)
        nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        kept = np.where(np.isnan(data), 0x7FC0, nearest_even)
        return handle(kept.astype(np.uint16), language.bfloat16)

    def cast_impl(self: Any, source: Any, target: Any) -> Any:
        if target.scalar.name == "bf16":
            return narrowed(widened(source).data)
        return cast(self, widened(source), target)

    def binary_op(self: Any, left: Any, right: Any, operation: Any) -> Any:
        if left.data.dtype != np.uint16 or left.dtype.scalar.name != "bf16":
            return binary(self, left, right, operation)
        result = binary(self, widened(left), widened(right), operation)
        return result if result.data.dtype == bool else narrowed(result.data)

    replace(
        builder,
        cast_impl=cast_impl,
        binary_op=binary_op,
        create_dot=lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest),
        get_bf16=lambda self, value: narrowed(np.array([value])),
    )


def _interpret_language_for_good(interpreter: Any) -> None:
    """Triton swaps its language around each launch, which is slow and misses `exp = tl.exp`."""
    language = interpreter.tl
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": language, "core": language.core}))
    replace(interpreter, _patch_lang=returning(SimpleNamespace(restore=returning(None))))


def _drop_per_launch_work(interpreter: Any) -> None:
    """Skip what only matters where compiled kernels or device memory exist too."""
    cached_inspect = SimpleNamespace(**vars(inspect))
    cached_inspect.getfullargspec = functools.cache(inspect.getfullargspec)
    parameters = functools.cache(inspect.signature)

    def bind(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        bound = parameters(kernel).bind(*args, **kwargs)
        bound.apply_defaults()
        return bound.arguments

    cached_inspect.getcallargs = bind
    replace(interpreter, inspect=cached_inspect)
    replace(
        interpreter.GridExecutor,
        _init_args_hst=lambda self, args, kwargs: (args, kwargs),
        _restore_args_dev=returning(None),
    )
    # The overflow check feeds an assertion that is off outside Triton's debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _skip_autotuning() -> None:
    from triton.runtime.autotuner import Autotuner

    replace(Autotuner, _bench=returning([0.0, 0.0, 0.0]), check_disk_cache=lambda s, k, c, f: f())


def install() -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from triton.runtime import interpreter

    from . import triton_shortcuts

    _record_launches(interpreter)
    _make_loop_variables_tensors(interpreter)
    _compute_bfloat16_as_float32(interpreter)
    _interpret_language_for_good(interpreter)
    _drop_per_launch_work(interpreter)
    _skip_autotuning()
    triton_shortcuts.install()
