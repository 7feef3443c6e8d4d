"""Turns the reports of the virtual GPU's race checker into events."""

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
    """Classify a race by its later access: reuse of freed memory, a host access or a GPU access."""
    if race.is_reuse:
        return "freed-buffer"
    return "host-access" if race.second.stream is None else "device-access"


def _emit_race(race: Race) -> None:
    """Emit a `Raced` event, unless the race is known to be harmless."""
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
def _confirming_checks(checker: RaceChecker) -> Iterator[None]:
    """Emit `RacesChecked` if the race checker examined any memory access in the `with` block.

    The event proves that the checker was active, so that a run without races can pass.
    """
    before = checker.accesses_checked
    yield
    if checker.accesses_checked > before:
        emit(RacesChecked())


def watch_races(late_stream: int | None) -> None:
    """Enable the virtual GPU's checker for races between CUDA streams, and log each race.

    If `late_stream` is given, delay the work of the stream with that id instead, and log no races.
    Such a run shows whether a race can change the output.
    """
    if late_stream is None:
        checking = functools.partial(_confirming_checks, RaceChecker(_emit_race).enable())
        hooks.when_worker_is_ready(lambda worker: worker.around_forward(checking))
    else:
        checker = RaceChecker().enable()
        hooks.when_worker_is_ready(lambda worker: checker.delay_stream(late_stream))
