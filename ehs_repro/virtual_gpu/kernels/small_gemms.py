"""vLLM's matmul for batches of up to 16 tokens, with the shapes of DeepSeek V3 and Kimi K3."""

from torch import Tensor

from .registry import kernel


@kernel("_C::dsv3_fused_a_gemm")
def _fused_a_gemm(output: Tensor, a: Tensor, b: Tensor, enable_pdl: bool = False) -> None:
    output.copy_(a.float() @ b.float())
