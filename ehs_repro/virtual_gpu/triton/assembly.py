"""Support for inline PTX in Triton kernels, limited to simple float32 arithmetic.

Approximate instructions, such as `ex2.approx`, are computed at full precision.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

from ..errors import NoStandInError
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


def _value(operand: str, registers: dict[str, Any]) -> Any:
    """Return the value of a PTX operand, which is a hexadecimal float literal or a register."""
    if operand.startswith("0f"):
        return np.uint32(int(operand[2:], 16)).view(np.float32)
    return registers[operand]


def _run(builder: Any, text: str, constraints: str, given: list[Any], *unused: Any) -> Any:
    """Evaluate the PTX in `text` on the operands `given`. Replaces `create_inline_asm`.

    Raise NoStandInError unless `constraints` declares one float output and only float inputs, and
    the PTX uses only the 32-bit instructions add, mul, ex2, lg2, rcp, rsqrt, tanh and mov.
    """
    statements = [each.strip() for each in text.strip("{} \n").split(";")]
    parsed = [_STATEMENT.fullmatch(each) for each in statements if each and each[0] != "."]
    if not (re.fullmatch("=f(,f)+", constraints) and all(parsed)):
        raise NoStandInError.naming("inline assembly in a Triton kernel")
    registers = {f"${number}": each.data for number, each in enumerate(given, 1)}
    for statement in filter(None, parsed):
        destination, *operands = map(str.strip, statement[2].split(","))
        values = [_value(operand, registers) for operand in operands]
        registers[destination] = _OPERATIONS[statement[1]](*values)
    result = interpreter.TensorHandle(np.asarray(registers["$0"], np.float32), tl.float32)
    return make_stub("a call of inline assembly", get_result=lambda number: result)


def install() -> None:
    replace(interpreter.InterpreterBuilder, create_inline_asm=_run)
