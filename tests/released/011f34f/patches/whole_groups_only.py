"""Fault: GDN accepts only whole speculative groups, as an older XPU kernel did."""

from typing import Any

from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from ehs_repro.worker.planting import around


@around(GDNAttentionMetadataBuilder, "build")
def require_whole_groups(build: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
    metadata = build(builder, *args, **kwargs)
    groups, size = metadata.num_spec_decodes, builder.num_spec + 1
    if metadata.num_spec_decode_tokens != groups * size:
        raise RuntimeError(
            "Expected spec_token == num_spec_decodes * (num_speculative_tokens + 1), "
            f"but {metadata.num_spec_decode_tokens} != {groups} * {size}"
        )
    return metadata
