"""Copied into a slim environment, where every interpreter imports it at start-up."""

import os
import sys
from importlib.machinery import SourceFileLoader
from typing import Any

# By the name that each is imported as.
LEFT_OUT = """cuda cudnn cutlass flashinfer humming instanttensor nccl quack ray tilelang
tokenspeed_mla tokenspeed_triton torchaudio torchcodec PyNvVideoCodec cupy z3""".split()  # noqa: SIM905


class _LeftOut:
    """It comes after every other finder, and keeps quiet when code only asks what is there."""

    def find_spec(self, name: str, *unused: Any) -> None:
        if name in LEFT_OUT and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            message = f"No module named {name!r}: it is left out of a slim environment; use --full"
            raise ModuleNotFoundError(message, name=name)


def prepare() -> None:
    sys.meta_path.append(_LeftOut())
    sys.setdlopenflags(os.RTLD_LAZY)  # The placeholders have none of CUDA's functions.
    if sys.dont_write_bytecode:  # What is used gets compiled once, but only in here.
        write = SourceFileLoader.set_data

        def write_inside(loader: Any, path: str, data: Any, **options: Any) -> None:
            if path.startswith(sys.prefix + os.sep):
                write(loader, path, data, **options)

        SourceFileLoader.set_data = write_inside  # type: ignore[method-assign,assignment]
        sys.dont_write_bytecode = False
