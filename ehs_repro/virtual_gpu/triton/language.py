"""Corrects the places where Triton's interpreter behaves differently from its compiler.

Loop variables get their compiled types, aliases such as `exp = tl.exp` work, and exceptions from
nested `@triton.jit` functions keep their type.
"""

import ast
import dataclasses
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ..replacing import replace, returning, unimplemented
from .lockstep import programs
from .tensors import tensor_of


def typed_range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """Iterate like `range`, but yield Triton tensors, as a compiled loop does.

    The loop variable has the widest integer type among the bounds, and at least int32. `hints` are
    the keyword arguments of `tl.range`, of which only the bounds and the step are used.
    """
    semantic = interpreter.interpreter_semantic
    given = [*bounds, *(hints[name] for name in ("arg1", "arg2", "step") if name in hints)]
    tensors = [semantic.to_tensor(bound) for bound in given if bound is not None]
    dtype = tl.int32
    for tensor in tensors:
        dtype = semantic.integer_promote_impl(dtype, tensor.dtype)
    kind = interpreter._get_np_dtype(dtype)
    data = [tensor.handle.data for tensor in tensors]
    if all(each.size == 1 for each in data):
        values: Any = ([value] for value in range(*(each.item() for each in data)))
    else:
        values = programs.steps(*((*data, 1)[:3] if data[1:] else (0, *data, 1)))
    for value in values:
        yield tensor_of(np.array(value, kind), dtype, False)


class _Transformer(interpreter.ASTTransformer):
    """Extends Triton's kernel rewriter so that a `range` loop's variable is a Triton tensor."""

    def visit_For(self, loop: ast.For) -> ast.AST:
        if (
            isinstance(loop.iter, ast.Call)
            and ast.unparse(loop.iter.func).split(".")[-1] == "range"
        ):
            # This name resolves because a rewritten kernel is given the interpreter's globals.
            semantic = ast.Name("interpreter_semantic", ast.Load())
            loop.iter.func = ast.Attribute(semantic, "typed_range", ast.Load())
        return self.generic_visit(loop)


def _call_from_a_kernel(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a `@triton.jit` function from a kernel, and let its exceptions propagate unchanged.

    Triton's own `__call__` wraps an exception at each level of nesting, which loses its type.
    """
    return function.rewrite()(*args, **kwargs)


def install() -> None:
    # Patch `triton.language` once and for all. Triton patches and restores it around each launch,
    # which is slow and misses aliases such as `exp = tl.exp`.
    interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    interpreter.interpreter_semantic.typed_range = typed_range
    replace(interpreter.FunctionRewriter, ast_transformer=_Transformer())
    replace(interpreter.InterpretedFunction, __call__=_call_from_a_kernel)
    replace(
        interpreter.InterpreterBuilder,
        create_extern_elementwise=unimplemented("an external function in a Triton kernel"),
    )
    # These two functions only let a kernel start before the previous kernel has finished.
    replace(tl.extra.cuda, gdc_wait=returning(None), gdc_launch_dependents=returning(None))
    # Skip the overflow check. Only an assertion uses its result, and that assertion is disabled
    # outside Triton's debug mode.
    builder = interpreter.interpreter_builder
    replace(builder, options=dataclasses.replace(builder.options, sanitize_overflow=False))
