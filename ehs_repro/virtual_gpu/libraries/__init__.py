"""CPU implementations of the kernel libraries that vLLM uses on an H100 and a B200.

These libraries, FlashInfer and DeepGEMM, compile or download their kernels. The virtual GPU
provides modules of the same names, so vLLM's own wrappers and selection logic run unchanged. Each
module of this package registers some of their functions when it is imported.
"""

import importlib
import pkgutil

from ..origins import Role, declare_role
from . import registry

declare_role(__file__, Role.KERNEL)


def install() -> None:
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    registry.install("flashinfer")
