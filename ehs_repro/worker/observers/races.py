"""What the virtual GPU's race checker finds."""

import contextlib
import functools
from collections.abc import Iterator

from ...formats.events import Raced, RacesChecked
from ...results import Detail
from ...virtual_gpu import Race, RaceChecker
from ..blame import place
from ..compat import hooks
from ..compat.harmless_races import is_harmless
from ..process.event_log import emit


def _detail(race: Race) -> Detail:
    if race.is_reuse:
        return "freed-buffer"
    return "host-access" if race.second.stream is None else "device-access"


def _tell(race: Race) -> None:
    if is_harmless(race):
        return
    emit(
        Raced(
            message=race.describe(place),
            source=place(*race.second.site),
            earlier_source=place(*race.first.site),
            stream=race.first.stream or 0,
            detail=_detail(race),
        )
    )


@contextlib.contextmanager
def _telling_of_checks(checker: RaceChecker) -> Iterator[None]:
    before = checker.accesses_checked
    yield
    if checker.accesses_checked > before:
        emit(RacesChecked())


def watch_races(late_stream: int | None) -> None:
    """With a late stream, work is deferred, and only the results are looked at."""
    if late_stream is None:
        checking = functools.partial(_telling_of_checks, RaceChecker(_tell).enable())
        hooks.when_worker_is_ready(lambda worker: worker.around_forward(checking))
    else:
        checker = RaceChecker().enable()
        hooks.when_worker_is_ready(lambda worker: checker.delay_stream(late_stream))
