"""Runs Triton kernels on the CPU, from their source, with Triton's own interpreter.

A kernel keeps its types, its pointer arithmetic and its place in a captured CUDA graph. A GPU's
scheduling is not reproduced: the programs (grid instances) of a launch run one at a time, or
together in one vectorized pass ("lockstep"), and always in the same order.

The subpackages `direct`, `lockstep` and `shortcuts` exist only for speed.
"""

import os

from ..fast_paths import uses_fast_path
from ..origins import Role, declare_role

declare_role(__file__, Role.INTERPRETER)


def install() -> None:
    """Patch Triton's interpreter for the virtual GPU. Do nothing unless TRITON_INTERPRET is 1."""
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
