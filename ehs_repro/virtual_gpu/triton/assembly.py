"""Support for inline PTX in Triton kernels: simple float32 arithmetic, and FP4 and fp8 rounding.

Approximate instructions, such as `ex2.approx`, are computed at full precision.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from ..errors import NoStandInError
from ..kernels.cache import to_fp8
from ..kernels.fp4 import e2m1_codes
from ..replacing import replace
from ..stubs import make_stub

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "mul": np.multiply,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "tanh": np.tanh,
    "mov": np.copy,
}
_STATEMENT = re.compile(rf"({'|'.join(_OPERATIONS)})(?:\.(?:approx|ftz|rn))*\.[fb]32 (.*)")
_OPERAND = r"(\$\d+|0f00000000)"
_CONVERSION = re.compile(rf"cvt\.rn\.satfinite\.(e2m1|e4m3)x2\.f32 \w+, {_OPERAND}, {_OPERAND}")
# These statements only move the converted bits to the output.
_MOVE = re.compile(r"cvt\.u32\.u(8|16) \$0, \w+|mov\.b32 \S+ \{.*\}|and\.b32 \$0, \w+, 255")


def _value(operand: str, registers: dict[str, Any]) -> Any:
    """Return the value of a PTX operand, which is a hexadecimal float literal or a register."""
    if operand.startswith("0f"):
        return np.uint32(int(operand[2:], 16)).view(np.float32)
    return registers[operand]


def _compute(statements: list[str], given: list[Any]) -> Any:
    """Return the float32 result of arithmetic statements, or None if one is not supported."""
    parsed = [_STATEMENT.fullmatch(each) for each in statements]
    if not (all(parsed) and all(each.dtype == tl.float32 for each in given)):
        return None
    registers = {f"${number}": each.data for number, each in enumerate(given, 1)}
    for statement in filter(None, parsed):
        destination, *operands = map(str.strip, statement[2].split(","))
        values = [_value(operand, registers) for operand in operands]
        registers[destination] = _OPERATIONS[statement[1]](*values)
    return registers["$0"]


def _codes(form: str, operand: str, given: list[Any], pack: int) -> torch.Tensor:
    """Return the E2M1 or E4M3 codes of a PTX operand. Each argument spans `pack` operands."""
    if operand == "0f00000000":
        return torch.tensor(0)
    values = torch.tensor(given[(int(operand[1:]) - 1) // pack].data)
    if form == "e2m1":
        return e2m1_codes(values).long()
    return to_fp8(values, torch.float8_e4m3fn).view(torch.uint8).long()


def _convert(statements: list[str], given: list[Any], pack: int) -> Any:
    """Return the pairs of narrow floats that the statements make, or None if they do more."""
    parsed = [_CONVERSION.fullmatch(each) for each in statements if not _MOVE.fullmatch(each)]
    if not (len(parsed) == pack and all(parsed) and parsed[0]):
        return None
    form, *operands = parsed[0].groups()
    high, low = (_codes(form, each, given, pack) for each in operands)
    return (high << (4 if form == "e2m1" else 8) | low).numpy()


def _run(
    builder: Any, text: str, constraints: str, given: list[Any], types: Any, is_pure: Any, pack: int
) -> Any:
    """Evaluate the PTX in `text` on the operands `given`. Replaces `create_inline_asm`.

    Raise NoStandInError unless the PTX has one output, and either converts floats to narrow floats
    or uses only the float32 instructions add, mul, ex2, lg2, rcp, rsqrt, tanh and mov.
    """
    lines = (each.strip() for each in text.strip("{} \n").split(";"))
    statements, dtype = [each for each in lines if each and each[0] != "."], types[0].scalar
    is_arithmetic = dtype == tl.float32
    values = _compute(statements, given) if is_arithmetic else _convert(statements, given, pack)
    if values is None or len(types) > 1:
        raise NoStandInError.naming("inline assembly in a Triton kernel")
    result = interpreter.TensorHandle(
        np.asarray(values).astype(interpreter._get_np_dtype(dtype)), dtype
    )
    return make_stub("a call of inline assembly", get_result=lambda number: result)


def install() -> None:
    replace(interpreter.InterpreterBuilder, create_inline_asm=_run)
