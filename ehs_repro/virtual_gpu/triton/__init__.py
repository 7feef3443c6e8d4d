"""Triton kernels, run from their source by Triton's own interpreter.

Kept: each kernel's types, its pointer arithmetic and its place in a captured graph.
Dropped: the order of programs. They run in lockstep or one by one, and always the same way.
"""

import os

from ..fast_paths import uses_fast_path
from ..origins import Role, declare_role

declare_role(__file__, Role.INTERPRETER)


def install() -> None:
    if os.environ.get("TRITON_INTERPRET") != "1":
        return
    from . import (
        assembly,
        bounds,
        cooperative,
        driver,
        language,
        launcher,
        libdevice,
        narrow_floats,
        shortcuts,
        sources,
    )
    from .direct import calls
    from .lockstep import shapes

    for part in (
        language,
        assembly,
        narrow_floats,
        bounds,
        cooperative,
        libdevice,
        launcher,
        driver,
    ):
        part.install()
    if uses_fast_path("triton-shortcuts"):
        shortcuts.install()
    if uses_fast_path("triton-lockstep"):
        shapes.install()
    if uses_fast_path("triton-cache"):
        sources.install()
    calls.install()
