"""Finds races between streams: accesses to the same bytes, one a write, that no wait orders.

Turn it on with `RaceChecker().enable()`, before the memory that matters is allocated. It then
stays on, and each forked process goes on with a copy of its own.
"""

from collections.abc import Callable

from . import streams
from .races import clocks, host
from .races.access_log import Race, access_log
from .races.clocks import host_clocks

hidden_from_race_checker = host_clocks.hidden


class RaceChecker:
    """Collects the races of this process. Each pair of source lines is reported once."""

    def __init__(self, on_race: Callable[[Race], None] | None = None) -> None:
        """`on_race` is called during the second access, so it can inspect the stack."""
        self.races: list[Race] = []
        self._listeners = [self.races.append, *filter(None, [on_race])]

    def enable(self) -> "RaceChecker":
        access_log.listeners += self._listeners
        if not host_clocks.is_on:
            clocks.install()
            host.install()
        return self

    @property
    def accesses_checked(self) -> int:
        return access_log.accesses_checked

    @staticmethod
    def delay_stream(number: int) -> None:
        """Run this stream's work only when something waits for it, to try a race's other order."""
        streams.late.number = number

    @staticmethod
    def delays_a_stream() -> bool:
        return streams.late.number is not None
