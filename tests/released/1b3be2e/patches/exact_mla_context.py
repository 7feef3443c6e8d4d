"""Fix: MLA's prefill takes its context lengths from the device, where they are exact."""

from typing import Any

from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

from ehs_repro.worker.planting import around


@around(MLACommonMetadataBuilder, "build")
def build(
    usual: Any, builder: Any, common_prefix_len: int, common_attn_metadata: Any, **more: Any
) -> Any:
    common_attn_metadata.seq_lens_cpu_upper_bound = common_attn_metadata.seq_lens.cpu()
    return usual(builder, common_prefix_len, common_attn_metadata, **more)
