"""Finds leaks: resources that grow as requests repeat, and blocks that are never freed."""

import itertools
from collections.abc import Sequence

from ...formats.events import Event, Scheduled, last
from ...results import Finding, counted
from ..compat.resource_counters import Reading, ResourceCounter, Unit
from .records import Run

_HINT_ONLY_UNITS = ("objects", "resident")
"""Units that also count ehs-repro's own memory.

Their growth is never reported as a leak. It only starts a closer measurement with tracemalloc.
"""

# A pool or table may grow by this much as it warms up, without counting as a leak.
_ALLOWED_GROWTH: dict[Unit, int] = {
    "blocks": 0,
    "entries": 8,
    "descriptors": 8,
    "threads": 8,
    "bytes": 32 << 10,
    "traced": 8 << 10,
    "objects": 512,
    "resident": 8 << 20,
}


def growing_counters(readings: list[Reading]) -> dict[ResourceCounter, int]:
    """Return the total growth of each resource counter that looks like a leak.

    `readings` holds the counters' values at successive times. A leaking counter rose from each
    reading to the next, and in total by more than `_ALLOWED_GROWTH` allows for its unit.
    """
    grown = {}
    for counter in readings[-1]:
        sizes = [reading.get(counter, 0) for reading in readings]
        always_rose = all(before < after for before, after in itertools.pairwise(sizes))
        if always_rose and sizes[-1] - sizes[0] > _ALLOWED_GROWTH[counter.unit]:
            grown[counter] = sizes[-1] - sizes[0]
    return grown


def with_unfreed_blocks(hang: Finding, run: Run, events: Sequence[Event]) -> Finding:
    """Return the finding for a stalled engine, adding any blocks that finished requests still hold.

    By the time of a stall, a connector has had every chance to release those blocks.
    """
    scheduled = last(Scheduled, events)
    holders = [run.find(span.request) for span in (scheduled.spans if scheduled else ())]
    finished = [each for each in holders if each and (each.finished or each.aborted)]
    blocks = {block for each in finished for group in each.blocks for block in group if block}
    if not blocks:
        return hang
    message = (
        f"{hang.message} Finished requests still hold {counted(len(blocks), 'KV cache block')}, "
        "which the scheduler frees only when the connector reports those requests as sent."
    )
    return hang.changed(message=message, detail="unfreed-blocks")


def retained(amounts: dict[str, int]) -> list[Finding]:
    """Return a leak finding for each resource of finished requests that an idle engine holds."""
    text = "The engine has a leak: after every request had finished, the number of {} was {:,}."
    return [
        Finding(kind="leak", message=text.format(name, amount), source=name)
        for name, amount in amounts.items()
    ]


def leaks(grown: dict[ResourceCounter, int], requests: int) -> list[Finding]:
    """Return one leak finding per unit, such as blocks or bytes, for its fastest-growing counter.

    `grown` holds the counters that look like leaks, with each one's growth over `requests`
    requests. Python's object count and the resident memory are left out, because they include
    ehs-repro's own use.
    """
    worst = {counter.unit: counter for counter in sorted(grown, key=grown.__getitem__)}
    return [
        Finding(
            kind="leak",
            message=(
                f"The engine has a leak: the number of {counter.name} grew steadily, by "
                f"{grown[counter]:,} over {requests:,} requests."
            ),
            source=counter.name,
        )
        for unit, counter in worst.items()
        if unit not in _HINT_ONLY_UNITS
    ]
