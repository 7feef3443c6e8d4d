"""Stand-ins for vLLM's compiled operators, under the schemas of the wheel's own libraries."""

import ctypes
import os

import torch

from ..build_products import package_with_extensions
from ..cuda.operators import override
from ..origins import Role, declare_role
from ..replacing import lacking
from . import (  # noqa: F401
    activations,
    attention,
    cache,
    experts,
    flash_attention,
    fp8,
    indexed_heads,
    latents,
    marlin,
    norms,
    rotary,
    sparse,
    tokens,
    views,
)
from .registry import STAND_INS

declare_role(__file__, Role.KERNEL)

_LIBRARIES = ("_*.so", "vllm_flash_attn/_*.so")
_KEYS = ("CUDA", "CPU", "CompositeExplicitAutograd", "CompositeImplicitAutograd")


def _load_libraries() -> set[str]:
    """The names of the operators that they define."""
    package = package_with_extensions()
    before = set(torch._C._dispatch_get_all_op_names())
    for library in (file for pattern in _LIBRARIES if package for file in package.glob(pattern)):
        # Lazily, as the driver's functions are not there. `ctypes.CDLL` would bind them all.
        # A library that does not load is left for vLLM's own import to report.
        ctypes.CDLL(None).dlopen(os.fsencode(library), os.RTLD_LAZY)
    return set(torch._C._dispatch_get_all_op_names()) - before


def _only_asks(name: str) -> bool:
    """Whether it is a test of a compute capability, which the host answers."""
    base, _, overload = name.partition(".")
    schema = torch._C._get_schema(base, overload)
    return "support" in base and "Tensor" not in str(schema)


def install() -> None:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in _load_libraries():
        if not _only_asks(name):
            missing = lacking(f"the compiled kernel torch.ops.{name.replace('::', '.')}")
            for key in (key for key in _KEYS if has_kernel(name, key)):
                override(name, STAND_INS.get(name, missing), key)
