"""Fix: Triton's MLA backend claims graphs only for decodes of one token."""

from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.backends.mla.triton_mla import TritonMLAMetadataBuilder

TritonMLAMetadataBuilder._cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
