"""Whether anything goes on growing while an engine serves the same requests again and again."""

import itertools

from ...results import Finding
from ..compat.resource_counters import Gauge, Reading, Unit

_HINTS = ("objects", "resident")
"""These count the harness's memory too, so they are only a reason to trace."""

# A pool or a table may grow by this much, and then stay.
_MOST_SETTLING: dict[Unit, int] = {
    "blocks": 0,
    "entries": 8,
    "descriptors": 8,
    "threads": 8,
    "bytes": 32 << 10,
    "traced": 8 << 10,
    "objects": 512,
    "resident": 8 << 20,
}


def growing(readings: list[Reading]) -> dict[Gauge, int]:
    """Each gauge that rose from every reading to the next, and by how much in all."""
    grown = {}
    for gauge in readings[-1]:
        sizes = [reading.get(gauge, 0) for reading in readings]
        never_rests = all(before < after for before, after in itertools.pairwise(sizes))
        if never_rests and sizes[-1] - sizes[0] > _MOST_SETTLING[gauge.unit]:
            grown[gauge] = sizes[-1] - sizes[0]
    return grown


def leaks(grown: dict[Gauge, int], requests: int) -> list[Finding]:
    """Of each unit, what grew most while so many requests were served."""
    worst = {gauge.unit: gauge for gauge in sorted(grown, key=grown.__getitem__)}
    return [
        Finding(
            kind="leak",
            message=f"A leak: {grown[gauge]:,} more {gauge.name} after {requests:,} more requests.",
            source=gauge.name,
        )
        for unit, gauge in worst.items()
        if unit not in _HINTS
    ]
