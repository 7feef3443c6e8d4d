"""Triton kernels, run from their source by Triton's own interpreter.

Kept: each kernel's types, its pointer arithmetic and its place in a captured graph.
Dropped: the order of programs. They run in lockstep or one by one, and always the same way.
"""

import os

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
        shortcuts,
        shapes,
        sources,
        calls,
    ):
        part.install()
