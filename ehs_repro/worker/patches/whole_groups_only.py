"""Fault: make Gated DeltaNet ignore accepted drafts if any request has only a partial draft set.

The cases `gdn-partial-group` and `gdn-partial-group-padded` detect this fault.
"""

from typing import Any

from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

from ehs_repro.worker.planting import around


@around(GDNAttentionMetadataBuilder, "build")
def forget_accepted(build: Any, builder: Any, *args: Any, **kwargs: Any) -> Any:
    metadata = build(builder, *args, **kwargs)
    if metadata.num_spec_decode_tokens != metadata.num_spec_decodes * (builder.num_spec + 1):
        metadata.num_accepted_tokens.fill_(1)
    return metadata
