"""CPU implementations of vLLM's compiled CUDA operators.

The wheel's own libraries are loaded to get the operators' schemas, and `install` then replaces each
operator's kernel. The other modules register their implementations when they are imported.
"""

import ctypes
import importlib
import os
import pkgutil

import torch

from ..build_products import package_with_extensions
from ..cuda.operators import override
from ..origins import Role, declare_role
from ..replacing import unimplemented
from .registry import CPU_IMPLEMENTATIONS

declare_role(__file__, Role.KERNEL)

_LIBRARIES = ("_*.so", "vllm_flash_attn/_*.so")
_DISPATCH_KEYS = ("CUDA", "CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _load_libraries() -> set[str]:
    """Load vLLM's compiled libraries, and return the names of the operators that they define."""
    package = package_with_extensions()
    before = set(torch._C._dispatch_get_all_op_names())
    for library in (file for pattern in _LIBRARIES if package for file in package.glob(pattern)):
        # Bind symbols lazily, because the CUDA driver's functions do not exist here and
        # `ctypes.CDLL(library)` would try to bind them all. If a library fails to load, vLLM's
        # own import reports that later.
        ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_LAZY)
    return set(torch._C._dispatch_get_all_op_names()) - before


def _is_capability_query(name: str) -> bool:
    """Return True if the operator only reports whether a compute capability is supported.

    Such an operator runs on the host, so it needs no replacement.
    """
    base, _, overload = name.partition(".")
    schema = torch._C._get_schema(base, overload)
    return "support" in base and "Tensor" not in str(schema)


def install() -> None:
    """Replace each compiled operator's kernel with its CPU implementation.

    An operator with no CPU implementation raises NoStandInError when it is called.
    """
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in _load_libraries():
        if not _is_capability_query(name):
            missing = unimplemented(f"the compiled kernel torch.ops.{name.replace('::', '.')}")
            for key in (key for key in _DISPATCH_KEYS if has_kernel(name, key)):
                override(name, CPU_IMPLEMENTATIONS.get(name, missing), key)
