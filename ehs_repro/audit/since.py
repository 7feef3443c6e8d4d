"""Implements `audit --since TIME`: reports each hidden-state file modified at or after TIME.

The files are reported whether or not they look damaged. The user passes the time from which the
server may have been faulty, such as the one that `canary` prints after a failure.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime

from ..errors import InputError
from ..formats.audit_results import Finding, Scanned


def parse_time(text: str) -> float:
    """Convert an ISO 8601 time to a Unix timestamp. A time without a zone is local time."""
    try:
        return datetime.fromisoformat(text.strip()).timestamp()
    except (ValueError, OverflowError) as error:
        raise InputError(
            f"--since {text} is not a valid time. Use ISO 8601, such as 2026-05-01T14:30:00Z."
        ) from error


def written_since(moment: float, scanned: list[Scanned]) -> Iterator[Finding]:
    """Yield a finding for each hidden-state file that was modified at or after `moment`."""
    for file in scanned:
        with suppress(FileNotFoundError):
            if file.shows == "states" and os.path.getmtime(file.path) >= moment:  # noqa: PTH204
                yield Finding(file.path, "since")
