"""The race checker, which finds missing waits between streams, or between a stream and the host.

A race is two accesses to the same bytes, at least one of them a write, with no wait that orders
them. Call `RaceChecker().enable()` before allocating the memory to be checked. The checker cannot
be turned off again, and each forked process continues with its own copy of the checker's state.
"""

from collections.abc import Callable

from . import streams
from .races import clocks, host
from .races.access_log import Race, access_log
from .races.clocks import host_clocks

hidden_from_race_checker = host_clocks.hidden


class RaceChecker:
    """Collects this process's races in `races`. Each pair of source lines is reported once."""

    def __init__(self, on_race: Callable[[Race], None] | None = None) -> None:
        """Create a checker. `on_race` is called during the second access, so it sees its stack."""
        self.races: list[Race] = []
        self._listeners = [self.races.append, *filter(None, [on_race])]

    def enable(self) -> "RaceChecker":
        """Start checking accesses, and return this checker."""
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
        """Queue the launches on stream `number` until something waits for them.

        This runs the two accesses of a race in the opposite order, to show the race's effect.
        """
        streams.delayed_stream.number = number

    @staticmethod
    def delays_a_stream() -> bool:
        """Return True if `delay_stream` has been called in this process."""
        return streams.delayed_stream.number is not None
