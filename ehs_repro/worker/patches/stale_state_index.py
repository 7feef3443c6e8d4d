"""Fault: leave the state indices of an earlier, larger batch in Mamba's padding rows.

The cases `mamba-block-index` and `mamba-padding` detect this fault.
"""

from typing import Any

from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder as Builder

from ehs_repro.worker.models.recurrent import BLOCK_INDICES
from ehs_repro.worker.planting import around


@around(Builder, "_update_metadata_for_cudagraph_capture")
def leave_padding_alone(update: Any, builder: Any, metadata: Any) -> Any:
    names = ("state_indices_tensor_d", *BLOCK_INDICES)
    buffers = [getattr(builder, name) for name in names if hasattr(builder, name)]
    earlier = [buffer.clone() for buffer in buffers]
    updated = update(builder, metadata)
    if real := int((metadata.seq_lens > 0).sum()):
        for buffer, before in zip(buffers, earlier, strict=True):
            buffer[real:] = before[real:]
    return updated
