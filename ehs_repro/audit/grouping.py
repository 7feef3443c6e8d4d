"""Groups files, paths or findings by a key."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")
Key = TypeVar("Key")


def group_by(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the items that have each key, in their original order. They need not be sorted."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups
