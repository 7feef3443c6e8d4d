"""Triton kernels, run from their source by Triton's own interpreter.

Kept: each kernel's types, its pointer arithmetic and its place in a captured graph.
Dropped: parallelism. Programs run in grid order, so races between them do not show.
"""

import os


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
    )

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
    ):
        part.install()
