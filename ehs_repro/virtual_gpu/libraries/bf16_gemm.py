"""FlashInfer's bfloat16 matmul, which vLLM uses for small batches on a B200."""

import torch
from torch import Tensor

from ..cuda.launches import launch_on_host
from .registry import library_kernel

_BLACKWELL_BACKENDS = ("cutlass", "tgv", "cute-dsl")


def _multiply(out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    product = a.float() @ b.float()
    out.copy_(product if bias is None else product + bias)


@library_kernel("flashinfer.gemm.mm_bf16", "flashinfer.mm_bf16")
def mm_bf16(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    pdl: bool | None = False,
    out: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    backend: str = "cudnn",
) -> Tensor:
    if (a.dtype, b.dtype) != (torch.bfloat16, torch.bfloat16):
        raise ValueError(f"mm_bf16 takes bfloat16 inputs, and got {a.dtype} and {b.dtype}")
    out = a.new_empty(len(a), b.shape[1], dtype=out_dtype) if out is None else out
    launch_on_host(_multiply, out, a, b, bias)
    return out


def _is_backend_supported(backend: str, compute_capability: int) -> bool:
    return backend not in _BLACKWELL_BACKENDS or compute_capability >= 100


vars(mm_bf16)["is_backend_supported"] = _is_backend_supported
