"""Fast paths through the Triton interpreter for arithmetic, loads and stores.

vLLM's kernels consist mostly of these operations on a few elements, where the interpreter spends
most of its time on type checks. The fast paths pass signed integers, floats, masks and pointers
straight to NumPy, and leave everything else to the interpreter's original function. The tests check
that both give the same results.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language import random
from triton.runtime import interpreter

from ...replacing import replace
from .accesses import fast_load, fast_store
from .arithmetic import (
    OPERATORS,
    fast_arange,
    fast_cast,
    fast_getitem,
    fast_operator,
    fast_philox,
    fast_where,
)
from .values import cached_numpy_dtype, fast_argument_conversion

SHORTCUTS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *(
        (tl.tensor, f"__{side}{name}__", functools.partial(fast_operator, function, bool(side)))
        for name, function in OPERATORS.items()
        for side in (("", "r") if name in ("add", "sub", "mul") else ("",))
    ),
    (tl.tensor, "__getitem__", fast_getitem),
    (tl.tensor, "to", fast_cast),
    (tl, "where", fast_where),
    (tl, "arange", fast_arange),
    (tl, "load", fast_load),
    (tl, "store", fast_store),
    (interpreter, "_get_np_dtype", cached_numpy_dtype),
    (interpreter, "_implicit_cvt", fast_argument_conversion),
    (random, "philox_impl", fast_philox),
]
"""Each fast path as (owner, attribute name, factory). A factory takes the original function."""


def install() -> None:
    """Install the fast paths. Call this after the interpreter has patched `triton.language`."""
    for owner, name, make in SHORTCUTS:
        shortcut = make(original := getattr(owner, name))
        shortcut.slow_path = original
        replace(owner, **{name: shortcut})
