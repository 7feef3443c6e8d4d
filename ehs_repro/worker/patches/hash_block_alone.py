"""Fault: hash each cache block without its parent, so that a hit can come from another prefix.

The case `repeated-block` detects this fault.
"""

from typing import Any

from vllm.v1.core import kv_cache_utils

from ehs_repro.worker.planting import around


@around(kv_cache_utils, "hash_block_tokens")
def without_parent(hash_block: Any, function: Any, parent: Any, *args: Any, **kwargs: Any) -> Any:
    return hash_block(function, None, *args, **kwargs)
