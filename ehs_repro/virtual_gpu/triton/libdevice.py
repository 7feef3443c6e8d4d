"""NumPy implementations of libdevice, CUDA's math library, which the interpreter cannot call.

The `fast_*` variants are computed at full precision. Any function that is not listed here raises
NoStandInError.
"""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice as portable
from triton.language.extra.cuda import libdevice as on_cuda
from triton.runtime import interpreter

from ..replacing import IfPresent, replace, unimplemented
from .narrow_floats import widened
from .tensors import tensor_of


def _from_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x: function(torch.from_numpy(np.array(x))).numpy()


def _count_bits(x: Any) -> Any:
    return np.unpackbits(np.ascontiguousarray(x)[..., None].view(np.uint8), axis=-1).sum(
        -1, np.int32
    )


_AS_IN_NUMPY = """abs cbrt ceil copysign cos cosh exp exp2 expm1 floor fmod hypot isinf isnan log
log10 log1p log2 rint signbit sin sinh sqrt tan tanh trunc"""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{f"fast_{name}f": getattr(np, name) for name in ("cos", "exp", "log", "log2", "sin", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "sin", "tan", "tan2", "tanh")},
    **{name: _from_torch(getattr(torch, name)) for name in ("erf", "erfc", "erfinv", "lgamma")},
    **dict.fromkeys(("div_rn", "fast_dividef"), np.divide),
    **dict.fromkeys(("pow", "fast_powf"), lambda x, y: np.power(x, y.astype(x.dtype))),
    **dict.fromkeys(("fma", "fma_rn"), lambda x, y, z: (x * np.float64(y) + z).astype(x.dtype)),
    "add_rn": np.add,
    "mul_rn": np.multiply,
    "sqrt_rn": np.sqrt,
    "nearbyint": np.rint,
    "finitef": np.isfinite,
    "rcp_rn": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    # Halfway cases round away from zero.
    "round": lambda x: np.trunc(x) + np.trunc(2 * (x - np.trunc(x))),
    "llrint": lambda x: np.rint(x).astype(np.int64),
    "float2int_rn": lambda x: np.rint(x).astype(np.int32),
    "popc": _count_bits,
}


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a function of NumPy arrays so that it takes and returns Triton tensors."""

    def apply(*arguments: Any, **unused: Any) -> Any:
        tensors = [interpreter.interpreter_semantic.to_tensor(value) for value in arguments]
        data = function(*(widened(tensor.handle).data for tensor in tensors))
        dtype = tl.int1 if data.dtype == bool else getattr(tl, data.dtype.name)
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tensor_of(data, dtype, is_block)

    return apply


def install() -> None:
    for module in (portable, on_cuda):
        names = [name for name, _ in inspect.getmembers(module, inspect.isfunction)]
        replace(module, **{name: unimplemented(f"libdevice.{name}") for name in names})
        replace(module, **{name: IfPresent(_elementwise(f)) for name, f in _FUNCTIONS.items()})
