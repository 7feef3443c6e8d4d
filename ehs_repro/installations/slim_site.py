"""Start-up code for a slim environment, which has vLLM without the GPU libraries.

This file is copied into the environment, and a .pth file imports it.
"""

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

# The import names of the packages that a slim environment leaves out.
LEFT_OUT = """cuda cudnn cutlass flashinfer humming instanttensor nccl quack ray tilelang
tokenspeed_mla tokenspeed_triton torchaudio torchcodec PyNvVideoCodec cupy z3""".split()  # noqa: SIM905


class _LeftOut:
    """An import finder that says to use --full when a package that was left out is imported.

    It runs after every other finder. It raises only for a real import, so
    `importlib.util.find_spec` still returns None.
    """

    def find_spec(self, name: str, *unused: Any) -> None:
        if name in LEFT_OUT and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            message = (
                f"No module named {name!r}: ehs-repro left it out of this environment to save "
                "disk space. To install every dependency of vLLM, use --full."
            )
            raise ModuleNotFoundError(message, name=name)


def prepare() -> None:
    """Set up the interpreter to run without the GPU libraries.

    This resolves C symbols lazily, explains failed imports of the packages that were left out, and
    caches the environment's bytecode even under `python -B`.
    """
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
