"""Detects races, by checking each memory access against earlier ones that may be unfinished.

Each allocation has a log of the reads and writes that CUDA streams have made to it.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from ...origins import only_relays
from .clocks import Clock, StreamKey, host_clocks
from .footprints import Footprint, overlap

_KEPT_WRITES = 64
_SMALLEST_BLOCK = 512  # Torch's caching allocator rounds smaller requests up to this size.

Site = tuple[str, int]
"""A source location: file name and line number."""


class Access(NamedTuple):
    """A read or write, with the source line and the stream that performed it."""

    site: Site
    writes: bool
    stream: int | None
    """The stream's number, or None for an access by the host."""

    def describe(self, place: Callable[[str, int], str]) -> str:
        who = "the host" if self.stream is None else _stream_name(self.stream)
        return f"{who}'s {'write' if self.writes else 'read'} at {place(*self.site)}"


def _stream_name(stream: int) -> str:
    return f"stream {stream}" if stream else "the default stream"


@dataclass(frozen=True)
class Race:
    """Two accesses to the same bytes, at least one of them a write, that no wait orders."""

    first: Access
    """The access that was issued first. It is always made by a stream, never by the host."""
    second: Access
    size: int
    """The size of the whole allocation, in bytes."""
    is_pinned: bool
    allocated_at: Site | None
    is_reuse: bool = False
    """True if `second` is a new allocation that may reuse freed memory which `first` still uses."""

    def describe(self, place: Callable[[str, int], str]) -> str:
        """Return a message that names both accesses, the buffer and the missing wait.

        `place` formats a file name and a line number. The bug records (cases/records/) of earlier
        ehs-repro releases match on parts of this text, such as "stream's write at" and "it needs
        record_stream".
        """
        first, second = self.first.describe(place), self.second.describe(place)
        earlier = _stream_name(self.first.stream or 0)
        later = "the host" if self.second.stream is None else _stream_name(self.second.stream)
        buffer = f"{self.size} bytes of {'pinned' if self.is_pinned else 'device'} memory"
        buffer += f" allocated at {place(*self.allocated_at)}" if self.allocated_at else ""
        advice = f"Make {later} wait for an event that {earlier} records after its access"
        if self.is_reuse:
            advice = (
                f"That buffer was freed and may be reused while {earlier} still accesses it, so "
                f"it needs record_stream for {earlier}, or a wait before it is freed"
            )
        return f"Nothing orders {second} after {first}, so they race on {buffer}. {advice}."


class Work(NamedTuple):
    """One kernel launch or host operation, with its source line and its vector clock."""

    site: Site
    clock: Clock
    stream_key: StreamKey | None = None
    """The stream of the launch, or None for a host operation."""


class _LogEntry(NamedTuple):
    """A logged access by a stream, with the bytes that it touched."""

    tick: int
    """The number of the launch on its stream."""
    access: Access
    footprint: Footprint
    copied_to: "weakref.ref[Any] | None" = None
    """The destination storage, if this access is the read of a device-to-host copy."""


@dataclass
class _AllocationRecord:
    """The race checker's state for one allocation: its size, source line and logged accesses."""

    size: int
    allocated_at: Site | None = None
    by_stream: dict[StreamKey, list[_LogEntry]] = field(default_factory=dict)
    record_stream_keys: set[StreamKey] = field(default_factory=set)
    """The streams for which `record_stream` was called on this allocation."""


def caller() -> Site:
    """Return the file and line of the innermost caller to which an access should be attributed.

    Frames in libraries, in the virtual GPU and in harness code that only forwards calls are
    skipped.
    """
    frame: FrameType = sys._getframe(1)
    while frame.f_back and (
        only_relays(frame.f_code.co_filename) or frame.f_code.co_name == "__torch_dispatch__"
    ):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def allocation_record_of(storage: Any) -> _AllocationRecord | None:
    """Return the race checker's log of the accesses to a CPU storage, or None if it has none.

    Pageable host memory has no record, nor has memory allocated before the checker was enabled.
    """
    return getattr(getattr(storage, "owner", None) or storage, "allocation_record", None)


def create_allocation_record(storage: Any, site: Site) -> None:
    """Start logging the accesses to `storage`, which was allocated at `site`."""
    storage.allocation_record = _AllocationRecord(storage.nbytes(), site)


def _is_abandoned(entry: _LogEntry, stream_key: StreamKey) -> bool:
    """Return True for a device-to-host copy whose destination was freed before any wait for it.

    No code can observe what such a copy reads, so reusing its source is harmless.
    """
    is_dropped = entry.copied_to is not None and entry.copied_to() is None
    return is_dropped and entry.tick > host_clocks.any_thread.get(stream_key, 0)


def _last_observable_access(record: _AllocationRecord, stream_key: StreamKey) -> _LogEntry | None:
    """Return the stream's last access to the allocation that can affect a result, or None.

    A device-to-host copy is ignored if its destination was freed before any wait for the copy.
    """
    return next(
        (
            old
            for old in reversed(record.by_stream[stream_key])
            if not _is_abandoned(old, stream_key)
        ),
        None,
    )


def _drop_finished_accesses(accesses: list[_LogEntry], known: int, is_pinned: bool) -> None:
    """Remove from one stream's log the accesses that this thread knows to have finished.

    Those are the accesses of the launches numbered up to `known`. If the memory is pinned, the last
    64 finished writes are kept, because another thread may read that memory without having waited
    for them.
    """
    if accesses[0].tick <= known:
        kept = [old for old in accesses if old.tick > known or (is_pinned and old.access.writes)]
        done = sum(old.tick <= known for old in kept)
        accesses[:] = kept[max(done - _KEPT_WRITES, 0) :]


class Ownership:
    """Detects when an allocation is freed while another stream may still be using it.

    This object is destroyed with the allocation's last tensor. At that point torch's caching
    allocator would make the block available again to the stream that allocated it.
    """

    def __init__(self, stream_key: StreamKey, storage: Any) -> None:
        self._stream_key, self._record = stream_key, storage.allocation_record

    def __del__(self) -> None:
        record = self._record
        if others := record.by_stream.keys() - record.record_stream_keys - {self._stream_key}:
            # A wait by any thread counts, because another thread may have kept the tensor alive
            # until its own wait returned.
            known = host_clocks.any_thread
            if any(
                record.by_stream[stream_key][-1].tick > known.get(stream_key, 0)
                for stream_key in others
            ):
                access_log.freed.append((self._stream_key, record))


class AccessLog:
    """Checks each access against the earlier ones to its allocation, and reports the races."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Race], None]] = []
        self.accesses_checked = 0
        self.freed: list[tuple[StreamKey, _AllocationRecord]] = []
        """Freed allocations that another stream may still use, each with its allocating stream."""
        self._reported: set[tuple[Site, Site]] = set()
        self._lock = threading.RLock()

    def _report(self, race: Race) -> None:
        self._reported.add((race.first.site, race.second.site))
        for listener in self.listeners:
            listener(race)

    def note(self, work: Work, storage: Any, footprint: Footprint, writes: bool) -> None:
        """Report any race between a new access and earlier ones, and log it if a stream made it.

        The launch or host operation `work` reads, or `writes`, the bytes of `storage` that
        `footprint` describes. A storage that the race checker does not track is ignored.
        """
        if (record := allocation_record_of(storage)) is None:
            return
        self.accesses_checked += 1
        access = Access(work.site, writes, work.stream_key and work.stream_key[1])
        is_pinned = hasattr(storage, "pinned")
        with self._lock:
            for stream_key, accesses in record.by_stream.items():
                known = work.clock.get(stream_key, 0)
                for old in reversed(accesses):
                    if old.tick <= known:
                        break
                    is_new = (old.access.site, work.site) not in self._reported
                    if (
                        (writes or old.access.writes)
                        and is_new
                        and overlap(old.footprint, footprint)
                    ):
                        self._report(
                            Race(old.access, access, record.size, is_pinned, record.allocated_at)
                        )
            if work.stream_key:
                own_accesses = record.by_stream.setdefault(work.stream_key, [])
                own_accesses.append(_LogEntry(work.clock[work.stream_key], access, footprint))
                _drop_finished_accesses(
                    own_accesses, host_clocks.thread.clock.get(work.stream_key, 0), is_pinned
                )

    def note_destination(self, source: Any, stream_key: StreamKey, destination: Any) -> None:
        """Mark the stream's last access to `source` as a copy to the host storage `destination`.

        If `destination` is freed before any wait for the copy, reusing `source` is then not a race.
        """
        with self._lock:
            if (record := allocation_record_of(source)) and (
                accesses := record.by_stream.get(stream_key)
            ):
                accesses[-1] = accesses[-1]._replace(copied_to=weakref.ref(destination))

    def note_allocation(self, work: Work, size: int) -> None:
        """Report a race if a new allocation could reuse a block that another stream still uses.

        The caching allocator may return any large enough block that was allocated on the same
        stream and has been freed.
        """
        with self._lock:
            for entry in [entry for entry in self.freed if entry[0] == work.stream_key]:
                stream_key, record = entry
                pending = [
                    last
                    for other in record.by_stream
                    if other != stream_key
                    and other not in record.record_stream_keys
                    and (last := _last_observable_access(record, other))
                    and last.tick > work.clock.get(other, 0)
                ]
                if pending and size > max(record.size, _SMALLEST_BLOCK):
                    continue
                self.freed[:] = [other for other in self.freed if other is not entry]
                for old in pending:
                    if all(old.access.site != first for first, _ in self._reported):
                        self._report(
                            Race(
                                old.access,
                                Access(work.site, True, stream_key[1]),
                                record.size,
                                False,
                                record.allocated_at,
                                True,
                            )
                        )


access_log = AccessLog()
