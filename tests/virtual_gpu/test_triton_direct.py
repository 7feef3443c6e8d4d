"""Compare Triton kernels run directly on NumPy values with the same kernels in the interpreter."""

import functools
import runpy
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton.language as tl
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_triton_interpreter import REFUSALS, floats, numbers, scalars, seeded
from triton.runtime.errors import InterpreterError

from ehs_repro.virtual_gpu.errors import IllegalAddressError
from ehs_repro.virtual_gpu.triton import launcher
from ehs_repro.virtual_gpu.triton.direct import calls

SOURCE = """
import triton
import triton.language as tl

@triton.jit
def operand(pointer, number, LITERAL: tl.constexpr, FORM: tl.constexpr):
    if FORM == "block":
        return tl.load(pointer + tl.arange(0, 4))
    if FORM == "scalar":
        return tl.load(pointer)
    return number if FORM == "argument" else LITERAL

@triton.jit
def kernel(see: tl.constexpr, p, q, n, N: tl.constexpr, A: tl.constexpr, B: tl.constexpr):
    lanes = tl.arange(0, 4)
    {statement}
"""
OPERATORS = "+ - * / // % & | ^ < <= > >= == !="
STATEMENTS = [
    *(f"see($a {operator} $b)" for operator in OPERATORS.split()),
    "see($a << ($b & 7), $a >> ($b & 7))",
    "see(-$a); see(~$b)",
    "x = $a; y = x; x += $b; see(x, y)",
    "see(1 if $a else 2, not $b, $a and $b)",
    "see(tl.where($a > 1, $a, $b))",
    "see(tl.maximum($a, $b), tl.minimum($a, $b))",
    "x = $a; see(x.to(tl.int32), x.to(tl.int64), x.to(tl.float32), tl.cast(x, tl.int1), x.dtype)",
    "see(tl.max($a), tl.min($a, 0), tl.argmax($a, 0), tl.max($a, 0, return_indices=True))",
    "see(tl.full((), $a, tl.int64), tl.zeros((), tl.int32), tl.program_id(0), tl.num_programs(1))",
    "see(tl.rand($a, $b))",
    "see(tl.arange(0, N % 9), tl.arange(4, 8))",
    "see((p + $a + $b).to(tl.int64) - p.to(tl.int64), (p - $b).to(tl.int64) - p.to(tl.int64))",
    "see(tl.load(p + lanes, $a > 0), tl.load(p + lanes, mask=$a > 0, other=$b))",
    "see(tl.load(p + 2, $a > 0, $b))",
    "see(tl.load(p + $b % 4, $b >= 0))",
    "see(tl.load(p.to(tl.int64).to(tl.pointer_type(tl.int32))))",
    "tl.store(p + lanes, $b, $a > 0)",
    "tl.store(p + 3 - lanes // 2, $b)",
    "tl.store(p + 1, $b, mask=$a > 0)",
    "for i in range(tl.load(p) % 3, tl.load(q) % 5): see(i)",
]
DIRECT_TYPES = [torch.int32, torch.int64] * 3 + [torch.float32, torch.bool]
tensors = st.builds(
    lambda values, dtype: torch.tensor(values).to(dtype).cuda(),
    st.lists(numbers, min_size=4, max_size=4),
    st.sampled_from(DIRECT_TYPES),
) | floats.map(torch.Tensor.float)
forms = st.sampled_from(["block", "scalar", "literal", "argument"])
folder = tempfile.TemporaryDirectory()


@functools.cache
def kernel_of(statement):
    path = Path(folder.name, f"kernel_{STATEMENTS.index(statement)}.py")
    statement = statement.replace("$a", "operand(p, n, N, A)").replace("$b", "operand(q, n, N, B)")
    path.write_text(SOURCE.format(statement=statement))
    return runpy.run_path(str(path))["kernel"]


def described(value):
    if isinstance(value, tuple):
        return [*map(described, value)]
    if not isinstance(value, tl.tensor):
        return repr(value)
    return str(value.type), value.handle.data.tobytes()


def outcome(kernel, left, right, number, *forms):
    """Return the values that the kernel computed and its inputs' final bytes, or "refused"."""
    seen, left, right = [], left.clone(), right.clone()
    try:
        kernel[(1,)](
            lambda *values: seen.append(described(values)), left, right, number, number, *forms
        )
    except (*REFUSALS, InterpreterError, AttributeError, IllegalAddressError):
        return "refused"
    return seen, left.view(torch.uint8).tolist(), right.view(torch.uint8).tolist()


@pytest.mark.parametrize("statement", STATEMENTS)
def test_direct_execution_matches_the_interpreter(statement):
    kernel, accepted = kernel_of(statement), []
    assert calls.rewritten(kernel.fn)

    @settings(seeded, max_examples=120)
    @given(st.tuples(tensors, tensors, scalars, forms, forms))
    @example((*torch.ones(2, 4, dtype=torch.int32).cuda(), -(2**31), "literal", "literal"))
    def compare(arguments):
        with mock.patch.object(launcher, "_MOST_DIRECT_PROGRAMS", 0):
            interpreted = outcome(kernel, *arguments)
        assert outcome(kernel, *arguments) == interpreted
        accepted.append(interpreted != "refused")

    compare()
    assert any(accepted)
