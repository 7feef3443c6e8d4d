"""Fault: stop the block allocator from clamping tokens plus lookahead to the length limit.

The case `block-table-overflow` detects this fault.
"""

from typing import Any
from unittest import mock

from vllm.v1.core.kv_cache_manager import KVCacheManager

from ehs_repro.worker.planting import around


@around(KVCacheManager, "allocate_slots")
def allocate_without_limit(allocate: Any, manager: Any, *args: Any, **kwargs: Any) -> Any:
    with mock.patch.object(manager, "max_model_len", 2 * manager.max_model_len):
        return allocate(manager, *args, **kwargs)
