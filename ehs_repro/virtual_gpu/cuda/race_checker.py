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
    """Finds memory accesses in this process that race because a stream or the host did not wait.

    After `enable`, the races are collected in `races`. Each pair of source lines is reported once.
    """

    def __init__(self, on_race: Callable[[Race], None] | None = None) -> None:
        """Create a checker, which does nothing until `enable` is called.

        `on_race` is called with each race while the later of its two accesses is running, so the
        callback can inspect the call stack of that access.
        """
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
        """Queue the launches on stream `number` until another stream or the host waits for them.

        If this stream made the first access of a race, that access then runs second, which shows
        the damage that the race can do.
        """
        streams.delayed_stream.number = number

    @staticmethod
    def delays_a_stream() -> bool:
        """Return True if `delay_stream` has made this process hold back some stream's launches."""
        return streams.delayed_stream.number is not None
