"""The file that every process of a case appends its events to. A fork inherits it."""

import os
from pathlib import Path

from ..formats.events import EVENT, Event

_descriptor = -1
_origin: dict[str, int] = {}


def open_in(directory: Path) -> None:
    global _descriptor
    _descriptor = os.open(directory / "events.jsonl", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)


def speak_for(engine: int, rank: int) -> None:
    """From now on, in this process."""
    _origin.update(engine=engine, rank=rank)


def emit(event: Event) -> None:
    """One write, so that the lines of two processes never mingle."""
    event = event.model_copy(update=_origin) if any(_origin.values()) else event
    line = event.model_dump_json().encode() + b"\n"
    if (written := os.write(_descriptor, line)) < len(line):
        os.write(_descriptor, line[written:])  # Only a full disk does that; this says so.


def clear() -> None:
    os.ftruncate(_descriptor, 0)


def size() -> int:
    return os.fstat(_descriptor).st_size


def read_from(start: int) -> tuple[list[Event], int]:
    """The whole lines from this byte on, and where the next one starts."""
    *lines, _ = os.pread(_descriptor, size() - start, start).split(b"\n")
    return [*map(EVENT.validate_json, lines)], start + sum(len(line) + 1 for line in lines)


def read() -> list[Event]:
    return read_from(0)[0]
