"""The log of what happened in vLLM during a case, such as scheduled batches and exceptions.

Hooks in vLLM (the observers) append the events, and the `judge` package reads them afterwards to
decide the verdict. The log is a list in memory. When vLLM runs in several processes, it is a file
that they all append to.
"""

import os
from pathlib import Path

from ...formats.events import EVENT, Event
from ...system.redaction import redact

_descriptor: int | None = None
_directory = Path()
_in_memory: list[Event] = []
_origin: dict[str, int] = {}


def share_in(directory: Path) -> None:
    """Keep the event log in a file in `directory` from now on, instead of in memory.

    Every process that is forked later, or that makes the same call, appends to the same file.
    """
    global _descriptor, _directory
    _directory = directory.absolute()
    _descriptor = os.open(directory / "events.jsonl", os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o644)


def directory() -> Path:
    """Return the case's folder. A server's working directory is the user's, so it may differ."""
    return _directory


def set_event_origin(engine: int, rank: int) -> None:
    """Label this process's later events with its data-parallel engine and its global rank."""
    _origin.update(engine=engine, rank=rank)


def emit(event: Event) -> None:
    """Append an event to the log."""
    event = event.changed(**_origin) if any(_origin.values()) else event
    if _descriptor is None:
        return _in_memory.append(event)
    # Use a single write, so that lines from different processes never interleave.
    line = redact(event.model_dump_json()).encode() + b"\n"
    if (written := os.write(_descriptor, line)) < len(line):
        # A short write means that the disk is full. Writing the rest raises that error.
        os.write(_descriptor, line[written:])


def clear() -> None:
    _in_memory.clear()
    if _descriptor is not None:
        os.ftruncate(_descriptor, 0)


def read_from(start: int) -> tuple[list[Event], int]:
    """Return the events from offset `start` on, and the offset to pass to the next call."""
    if _descriptor is None:
        return _in_memory[start:], len(_in_memory)
    *lines, _ = os.pread(_descriptor, os.fstat(_descriptor).st_size - start, start).split(b"\n")
    return [*map(EVENT.validate_json, lines)], start + sum(len(line) + 1 for line in lines)


def read() -> list[Event]:
    return read_from(0)[0]
