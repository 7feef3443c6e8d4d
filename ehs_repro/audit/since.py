"""The files that were written after a server was last known to be good."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from ..errors import InputError
from ..formats.audit_results import Finding, Scanned


def parse_time(text: str) -> float:
    """With no zone, it is this machine's."""
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError) as error:
        raise InputError(f"--since {text} is no time such as 2026-05-01T14:30:00Z.") from error


def written_since(moment: float, scanned: list[Scanned]) -> Iterator[Finding]:
    for file in scanned:
        with suppress(FileNotFoundError):
            if file.shows == "states" and os.path.getmtime(file.path) >= moment:  # noqa: PTH204
                yield Finding(file.path, "since")
