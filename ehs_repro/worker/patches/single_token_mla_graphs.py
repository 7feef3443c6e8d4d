"""Fix: make the Triton MLA backend declare CUDA graph support only for single-token decodes."""

from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAMetadataBuilder

TritonMLAMetadataBuilder._cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
