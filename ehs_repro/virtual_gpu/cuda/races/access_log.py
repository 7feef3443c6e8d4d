"""For each allocation, the device's accesses that may still be under way."""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from ...origins import only_relays
from .clocks import Clock, Lane, host_clocks
from .footprints import Footprint, overlap

_KEPT_WRITES = 64
_SMALLEST_BLOCK = 512  # The caching allocator rounds up to this.

Site = tuple[str, int]


class Side(NamedTuple):
    site: Site
    writes: bool
    stream: int | None
    """None for the host."""

    def describe(self, place: Callable[[str, int], str]) -> str:
        who = "the host" if self.stream is None else _name_of(self.stream)
        return f"{who}'s {'write' if self.writes else 'read'} at {place(*self.site)}"


def _name_of(stream: int) -> str:
    return f"stream {stream}" if stream else "the default stream"


@dataclass(frozen=True)
class Race:
    first: Side
    second: Side
    size: int
    is_pinned: bool
    allocated_at: Site | None
    is_reuse: bool = False

    def describe(self, place: Callable[[str, int], str]) -> str:
        first, second = self.first.describe(place), self.second.describe(place)
        earlier = _name_of(self.first.stream or 0)
        later = "the host" if self.second.stream is None else _name_of(self.second.stream)
        buffer = f"{self.size} bytes of {'pinned' if self.is_pinned else 'device'} memory"
        buffer += f" from {place(*self.allocated_at)}" if self.allocated_at else ""
        missing = f"{later} has to wait for an event that {earlier} records after its access"
        if self.is_reuse:
            buffer += ", which is freed and may be reused"
            missing = f"it needs record_stream for {earlier}, or a wait before it is freed"
        return f"Nothing orders {second} after {first}, in {buffer}: {missing}."


class Work(NamedTuple):
    """One launch, or with no lane, something that the host does."""

    site: Site
    clock: Clock
    lane: Lane | None = None


class _Access(NamedTuple):
    tick: int
    side: Side
    footprint: Footprint
    copied_to: "weakref.ref[Any] | None" = None
    """The host's storage, if it is a copy to one."""


@dataclass
class _Page:
    size: int
    allocated_at: Site | None = None
    by_lane: dict[Lane, list[_Access]] = field(default_factory=dict)
    recorded_for: set[Lane] = field(default_factory=set)


def caller() -> Site:
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        only_relays(frame.f_code.co_filename) or frame.f_code.co_name == "__torch_dispatch__"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def page_of(storage: Any) -> _Page | None:
    """None for memory that the device cannot reach, or that is older than the checker."""
    return getattr(getattr(storage, "owner", None) or storage, "page", None)


def open_page(storage: Any, site: Site) -> None:
    storage.page = _Page(storage.nbytes(), site)


def _is_abandoned(access: _Access, lane: Lane) -> bool:
    """Whether it is a copy that was dropped with no wait, so that nobody sees what it reads."""
    is_dropped = access.copied_to is not None and access.copied_to() is None
    return is_dropped and access.tick > host_clocks.any_thread.get(lane, 0)


def _last_that_matters(page: _Page, lane: Lane) -> _Access | None:
    return next((old for old in reversed(page.by_lane[lane]) if not _is_abandoned(old, lane)), None)


def _forget_what_is_done(accesses: list[_Access], known: int, is_pinned: bool) -> None:
    """Another thread may not know yet what this one does, so a few writes to the host stay."""
    if accesses[0].tick <= known:
        kept = [old for old in accesses if old.tick > known or (is_pinned and old.side.writes)]
        done = sum(old.tick <= known for old in kept)
        accesses[:] = kept[max(done - _KEPT_WRITES, 0) :]


class Ownership:
    """Dies with the last tensor of an allocation, which then goes back to its own stream."""

    def __init__(self, lane: Lane, storage: Any) -> None:
        self._lane, self._page = lane, storage.page

    def __del__(self) -> None:
        page = self._page
        if others := page.by_lane.keys() - page.recorded_for - {self._lane}:
            known = host_clocks.any_thread  # Another may have held it until its own wait was over.
            if any(page.by_lane[lane][-1].tick > known.get(lane, 0) for lane in others):
                access_log.freed.append((self._lane, page))


class AccessLog:
    """Checks each access against the earlier ones to its allocation, and reports the races."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Race], None]] = []
        self.accesses_checked = 0
        self.freed: list[tuple[Lane, _Page]] = []
        """Allocations that went back to a stream while another stream may still use them."""
        self._reported: set[tuple[Site, Site]] = set()
        self._lock = threading.RLock()

    def _report(self, race: Race) -> None:
        self._reported.add((race.first.site, race.second.site))
        for listener in self.listeners:
            listener(race)

    def note(self, work: Work, storage: Any, footprint: Footprint, writes: bool) -> None:
        if (page := page_of(storage)) is None:
            return
        self.accesses_checked += 1
        side = Side(work.site, writes, work.lane and work.lane[1])
        is_pinned = hasattr(storage, "pinned")
        with self._lock:
            for lane, accesses in page.by_lane.items():
                known = work.clock.get(lane, 0)
                for old in reversed(accesses):
                    if old.tick <= known:
                        break
                    is_new = (old.side.site, work.site) not in self._reported
                    if (writes or old.side.writes) and is_new and overlap(old.footprint, footprint):
                        self._report(Race(old.side, side, page.size, is_pinned, page.allocated_at))
            if work.lane:
                own = page.by_lane.setdefault(work.lane, [])
                own.append(_Access(work.clock[work.lane], side, footprint))
                _forget_what_is_done(own, host_clocks.thread.clock.get(work.lane, 0), is_pinned)

    def note_destination(self, source: Any, lane: Lane, destination: Any) -> None:
        """The lane's last access to `source` has copied it to the host."""
        with self._lock:
            if (page := page_of(source)) and (accesses := page.by_lane.get(lane)):
                accesses[-1] = accesses[-1]._replace(copied_to=weakref.ref(destination))

    def note_allocation(self, work: Work, size: int) -> None:
        """The allocator may give it any freed block of that stream which is large enough."""
        with self._lock:
            for entry in [entry for entry in self.freed if entry[0] == work.lane]:
                lane, page = entry
                pending = [
                    last
                    for other in page.by_lane
                    if other != lane
                    and other not in page.recorded_for
                    and (last := _last_that_matters(page, other))
                    and last.tick > work.clock.get(other, 0)
                ]
                if pending and size > max(page.size, _SMALLEST_BLOCK):
                    continue
                self.freed[:] = [other for other in self.freed if other is not entry]
                for old in pending:
                    if all(old.side.site != first for first, _ in self._reported):
                        self._report(
                            Race(
                                old.side,
                                Side(work.site, True, lane[1]),
                                page.size,
                                False,
                                page.allocated_at,
                                True,
                            )
                        )


access_log = AccessLog()
