"""Fix: give KV cache groups back their `kv_cache_spec`, which hs-connectors 0.9.0 reads.

Without it, `--connector speculators-mooncake` crashes at start-up on vLLM 0.36.0. For a group with
several specs, this gives the hidden-state cache's if the group has it, and otherwise the first.
"""

from typing import Any

from vllm.v1.kv_cache_interface import HiddenStateCacheSpec, KVCacheGroup


def one_spec(group: Any) -> Any:
    specs = group.kv_cache_specs.values()
    return max(specs, key=lambda spec: isinstance(spec, HiddenStateCacheSpec))


KVCacheGroup.kv_cache_spec = property(one_spec)
