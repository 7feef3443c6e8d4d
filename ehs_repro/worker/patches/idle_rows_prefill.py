"""Fault: make Mamba treat each padding row as a prefill, as it did before the upstream fix.

The case `padding-as-prefill` detects this fault.
"""

from typing import Any

from vllm.v1.attention.backends.mamba_attn import BaseMambaAttentionMetadataBuilder as Builder

from ehs_repro.worker.planting import around


@around(Builder, "_compute_common_metadata")
def mark_padding(compute: Any, builder: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
    is_padding = batch.query_start_loc_cpu.diff() == 0
    marked = batch.replace(is_prefilling=batch.is_prefilling | is_padding)
    return compute(builder, marked, *args, **kwargs)
