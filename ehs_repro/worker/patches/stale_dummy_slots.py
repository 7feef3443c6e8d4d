"""Fault: make a dummy batch write to the cache slots of the last real batch.

The case `idle-data-rank` detects this fault.
"""

from vllm.v1.worker.gpu.block_table import BlockTables

from ehs_repro.worker.planting import around

around(BlockTables, "get_dummy_slot_mappings")(
    lambda clear, tables, rows, *rest: tables.slot_mappings[:, :rows]
)
