"""Support for the inline PTX with which vLLM's Triton kernels quantize to NVFP4 on a B200."""

import os
import re
from types import ModuleType
from typing import Any

import torch

from ..environment import has_kernel_libraries
from ..kernels.fp4 import e2m1_codes
from ..replacing import around, when_imported
from ..stubs import make_stub

_OPERAND = r"(\$\d+|0f00000000)"
_CONVERSION = re.compile(rf"cvt\.rn\.satfinite\.(e2m1|e4m3)x2\.f32 \w+, {_OPERAND}, {_OPERAND}")
# These statements only move the converted bits to the output.
_MOVE = re.compile(
    r"\.reg .*|cvt\.u32\.u(8|16) \$0, \w+|mov\.b32 \S+ \{.*\}|and\.b32 \$0, \w+, 255"
)


def _codes(form: str, operand: str, given: list[Any], pack: int) -> torch.Tensor:
    """Return the E2M1 or E4M3 codes of a PTX operand. Each argument spans `pack` operands."""
    if operand == "0f00000000":
        return torch.tensor(0)
    values = torch.tensor(given[(int(operand[1:]) - 1) // pack].data)
    if form == "e2m1":
        return e2m1_codes(values).long()
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8).long()


def _add_conversions(unused: ModuleType) -> None:
    import triton.language as tl
    from triton.runtime import interpreter

    @around(interpreter.InterpreterBuilder, "create_inline_asm")
    def run(
        original: Any, builder: Any, text: str, constraints: str, given: list[Any], *rest: Any
    ) -> Any:
        """Convert pairs of floats to narrow floats, or else leave the PTX to `original`."""
        statements = filter(None, (each.strip() for each in text.strip("{} \n").split(";")))
        parsed = [_CONVERSION.fullmatch(each) for each in statements if not _MOVE.fullmatch(each)]
        pack = rest[-1]
        if not (len(parsed) == pack and all(parsed) and parsed[0]):
            # PTX lets a float use an untyped register.
            is_float = text.startswith("rcp.approx") and given[0].dtype == tl.float32
            return original(builder, text, "=f,f" if is_float else constraints, given, *rest)
        form, *operands = parsed[0].groups()
        high, low = (_codes(form, each, given, pack) for each in operands)
        pairs = (high << (4 if form == "e2m1" else 8) | low).numpy()
        dtype = rest[0][0].scalar
        result = interpreter.TensorHandle(pairs.astype(interpreter._get_np_dtype(dtype)), dtype)
        return make_stub("a call of inline assembly", get_result=lambda number: result)


def install() -> None:
    if has_kernel_libraries() and os.environ.get("TRITON_INTERPRET") == "1":
        # By the time of this import, Triton's interpreter has its support for other PTX.
        when_imported("vllm.triton_utils", optional=True)(_add_conversions)
