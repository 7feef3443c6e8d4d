"""Short cuts through the Triton interpreter for arithmetic, loads and stores.

vLLM's kernels are mostly such operations on a handful of elements, where the interpreter
spends its time on type checks. Signed integers, floats, masks and pointers go straight to
NumPy here; anything else takes the interpreter's own path. The tests compare the two.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.language import random
from triton.runtime import interpreter

from ...replacing import replace
from .accesses import loading, storing
from .arithmetic import OPERATORS, casting, choosing, counting, indexing, operating, random_bits
from .values import converting, remembering

SHORTCUTS: list[tuple[Any, str, Callable[[Any], Any]]] = [
    *(
        (tl.tensor, f"__{side}{name}__", functools.partial(operating, function, bool(side)))
        for name, function in OPERATORS.items()
        for side in (("", "r") if name in ("add", "sub", "mul") else ("",))
    ),
    (tl.tensor, "__getitem__", indexing),
    (tl.tensor, "to", casting),
    (tl, "where", choosing),
    (tl, "arange", counting),
    (tl, "load", loading),
    (tl, "store", storing),
    (interpreter, "_get_np_dtype", remembering),
    (interpreter, "_implicit_cvt", converting),
    (random, "philox_impl", random_bits),
]
"""Where each goes, and what makes it from the interpreter's own function."""


def install() -> None:
    """Call it once the interpreter has replaced the language."""
    for owner, name, make in SHORTCUTS:
        shortcut = make(usual := getattr(owner, name))
        shortcut.usual = usual
        replace(owner, **{name: shortcut})
