"""Makes vLLM call the CPU implementation of FlashAttention 4 on an H100 and a B200.

vLLM writes its custom attention masks as small CuTe DSL functions. They only index and compare, so
they run unchanged on CPU tensors once the few DSL names that they use are defined.
"""

import inspect
import re
import sys
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from ..environment import has_kernel_libraries
from ..libraries.flash_attention4 import INTERFACE, flash_attn_fwd
from ..replacing import around, returning, unimplemented, when_imported
from ..stubs import provide_module

_PACKAGE = INTERFACE.rpartition(".")[0]


def _unchanged(value: Any, *unused: Any) -> Any:
    return value


def _with_mask_language(make_mask: Any, *args: Any, **kwargs: Any) -> Any:
    """Call `make_mask` while `import cutlass` gives torch equivalents of the DSL's names."""
    cute = SimpleNamespace(jit=_unchanged, TensorSSA=torch.Tensor)
    cutlass = SimpleNamespace(
        cute=cute,
        Int32=torch.as_tensor,
        min=torch.minimum,
        max=torch.maximum,
    )
    modules: dict[str, Any] = sys.modules
    hidden = modules["cutlass"]
    modules.update({"cutlass": cutlass, "cutlass.cute": cute})
    try:
        return make_mask(*args, **kwargs)
    finally:
        modules["cutlass"] = hidden
        del modules["cutlass.cute"]


def _run_masks_in_torch(backend: ModuleType) -> None:
    for name in ("_make_mm_prefix_mask_mod", "_make_rswa_mask_mod"):
        around(backend, name, optional=True)(_with_mask_language)


def _provide_interface(caller: ModuleType) -> None:
    """Provide the entry point, with as many results as this release's `caller` unpacks."""
    unpacked = re.search(r"(.+) = _flash_attn_fwd\(", inspect.getsource(caller))
    count = unpacked[1].count(",") + 1 if unpacked else None

    def forward(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return flash_attn_fwd(*args, **kwargs)[:count]

    # The scheduler's metadata only says how to split the work.
    provide_module(INTERFACE, _flash_attn_fwd=forward, get_scheduler_metadata=returning(None))


def install() -> None:
    if not has_kernel_libraries():
        return
    provide_module(_PACKAGE, flash_attn_varlen_func=unimplemented("FlashAttention 4's public API"))
    when_imported("vllm.vllm_flash_attn.flash_attn_interface", optional=True)(_provide_interface)
    provide_module(f"{_PACKAGE}.utils", scalar_to_ssa=_unchanged, ssa_to_scalar=_unchanged)
    when_imported("vllm.v1.attention.backends.flash_attn")(_run_masks_in_torch)
