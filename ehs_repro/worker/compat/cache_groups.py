"""Reads vLLM's KV-cache groups, whose attributes differ between releases."""

from collections.abc import Iterator
from typing import Any

from ...formats.events import CacheGroup

_WINDOWS = ("sliding_window", "attention_chunk_size")


def _is_recurrent(group: Any) -> bool:
    specs = getattr(group, "kv_cache_specs", None)
    return "Mamba" in type(next(iter(specs.values())) if specs else group.kv_cache_spec).__name__


def _has_slot_per_token(group: Any) -> bool:
    """Return False for a group such as a circular buffer. vLLM 0.34 says so in the group's spec."""
    return getattr(getattr(group, "kv_cache_spec", group), "uses_slot_mapping", True)


def _retained_tokens(group: Any) -> int:
    """Return how many tokens before a step a group's sliding window keeps, or 0 if it has none."""
    if hasattr(group, "sliding_window_reach"):
        return group.sliding_window_reach
    spec = getattr(group, "kv_cache_spec", None)
    return getattr(getattr(spec, "first_spec", spec), "num_retained_tokens", 0)


def _holds_states(group: Any) -> bool:
    """Return True for the hidden-state cache's group, which early releases mark only by name."""
    specs = getattr(group, "kv_cache_specs", {}).values()
    has_own_spec = any("HiddenState" in type(spec).__name__ for spec in specs)
    return has_own_spec or any("cache_only_layers" in name for name in group.layer_names)


def _windows(group: Any) -> Iterator[int]:
    """Yield the attention window sizes of a KV-cache group, with 0 where there is no window.

    The sizes come from the group's manager config if it has one, and otherwise from its layers.
    """
    if manager := getattr(group, "manager_config", None):
        holders = [manager.params]
    else:
        spec = group.kv_cache_spec
        holders = [*getattr(spec, "kv_cache_specs", {"": spec}).values()]
    return (getattr(each, name, 0) or 0 for each in holders for name in _WINDOWS)


def widest_window(group: Any) -> int:
    """Return the largest sliding window or attention chunk of a group's layers, or 0."""
    return max(_windows(group), default=0)


def describe(group: Any) -> CacheGroup:
    return CacheGroup(
        block_size=getattr(group, "block_size", 0) or group.kv_cache_spec.block_size,
        is_recurrent=_is_recurrent(group),
        holds_states=_holds_states(group),
        has_slot_per_token=_has_slot_per_token(group),
        window=_retained_tokens(group),
    )
