"""Where a case's events go: a list, or a file that every process inherits and appends to."""

import os
from pathlib import Path

from ...formats.events import EVENT, Event
from ...system.redaction import redact

_descriptor: int | None = None
_kept: list[Event] = []
_origin: dict[str, int] = {}


def share_in(directory: Path) -> None:
    """From now on, with the processes that this one forks."""
    global _descriptor
    _descriptor = os.open(directory / "events.jsonl", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)


def speak_for(engine: int, rank: int) -> None:
    """From now on, in this process."""
    _origin.update(engine=engine, rank=rank)


def emit(event: Event) -> None:
    event = event.changed(**_origin) if any(_origin.values()) else event
    if _descriptor is None:
        return _kept.append(event)
    # One write, so that the lines of two processes never mingle.
    line = redact(event.model_dump_json()).encode() + b"\n"
    if (written := os.write(_descriptor, line)) < len(line):
        os.write(_descriptor, line[written:])  # Only a full disk does that; this says so.


def clear() -> None:
    _kept.clear()
    if _descriptor is not None:
        os.ftruncate(_descriptor, 0)


def read_from(start: int) -> tuple[list[Event], int]:
    """The events from this place on, and the place of the next."""
    if _descriptor is None:
        return _kept[start:], len(_kept)
    *lines, _ = os.pread(_descriptor, os.fstat(_descriptor).st_size - start, start).split(b"\n")
    return [*map(EVENT.validate_json, lines)], start + sum(len(line) + 1 for line in lines)


def read() -> list[Event]:
    return read_from(0)[0]
