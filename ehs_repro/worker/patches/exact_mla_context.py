"""Fix: make MLA prefill use the exact context lengths on the GPU, not the host's upper bound."""

from typing import Any

from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

from ehs_repro.worker.planting import around


@around(MLACommonMetadataBuilder, "build")
def build(
    original: Any, builder: Any, common_prefix_len: int, common_attn_metadata: Any, **more: Any
) -> Any:
    common_attn_metadata.seq_lens_cpu_upper_bound = common_attn_metadata.seq_lens.cpu()
    return original(builder, common_prefix_len, common_attn_metadata, **more)
