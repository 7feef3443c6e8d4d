"""A happens-before checker: accesses to the same bytes race if one writes and no wait orders them.

It is off until `enable`, and then every process that forks has its own.
"""

from collections.abc import Callable

from . import clocks, host, ledger
from .ledger import Race

__all__ = ["Race", "enable", "unseen"]

unseen = clocks.unseen


def enable(on_race: Callable[[Race], None]) -> None:
    """Before any memory that matters is allocated."""
    ledger.report_to(on_race)
    clocks.install()
    host.install()
