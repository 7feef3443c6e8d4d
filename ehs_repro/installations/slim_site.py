"""Start-up code for a slim environment. It is copied there, and a .pth file imports it."""

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

# The import names of the packages that a slim environment leaves out.
LEFT_OUT = """cuda cudnn cutlass flashinfer humming instanttensor nccl quack ray tilelang
tokenspeed_mla tokenspeed_triton torchaudio torchcodec PyNvVideoCodec cupy z3""".split()  # noqa: SIM905


class _LeftOut:
    """An import finder that explains why a package is missing from a slim environment.

    It runs after every other finder. It raises only for a real import, so code that probes with
    `importlib.util.find_spec` still gets None.
    """

    def find_spec(self, name: str, *unused: Any) -> None:
        if name in LEFT_OUT and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            message = f"No module named {name!r}: it is left out of a slim environment; use --full"
            raise ModuleNotFoundError(message, name=name)


def prepare() -> None:
    """Set up the interpreter to run without the GPU libraries."""
    sys.meta_path.append(_LeftOut())
    # Resolve symbols lazily, because the placeholder libraries define none of CUDA's functions.
    sys.setdlopenflags(os.RTLD_LAZY)
    # A slim install is not precompiled. Cache bytecode even under -B, so that each module is
    # compiled only once, but write it only inside this environment.
    if sys.dont_write_bytecode:
        write = SourceFileLoader.set_data

        def write_inside(loader: Any, path: str, data: Any, **options: Any) -> None:
            if path.startswith(sys.prefix + os.sep):
                write(loader, path, data, **options)

        SourceFileLoader.set_data = write_inside  # type: ignore[method-assign,assignment]
        sys.dont_write_bytecode = False
