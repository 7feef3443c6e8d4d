"""A binary search that tolerates items which cannot be tested."""

from collections.abc import Callable, Sequence

from ..formats.search_results import Boundary, Item


def find_boundary(items: Sequence[Item], differs: Callable[[Item], bool | None]) -> Boundary[Item]:
    """Binary-search `items` for the point where the predicate `differs` changes to True.

    Return the last False item, the first True item, and any untestable items between them. The
    caller guarantees False for the first item and True for the last. `differs` is called at most
    once for each other item, and returns None if the item cannot be tested.
    """
    low, high = 0, len(items) - 1
    unknown: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in unknown]:
        middle = untried[len(untried) // 2]
        answer = differs(items[middle])
        if answer is None:
            unknown.add(middle)
        elif answer:
            high = middle
        else:
            low = middle
    return Boundary(items[low], items[high], list(items[low + 1 : high]))
