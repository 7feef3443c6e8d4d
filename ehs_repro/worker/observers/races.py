"""What the virtual GPU's race checker finds."""

import contextlib
from collections.abc import Iterator

from ...formats.events import Raced, RacesChecked
from ...results import Detail
from ...virtual_gpu.cuda import races, streams
from ..blame import place
from ..compat import hooks
from ..compat.harmless_races import is_harmless
from ..event_log import emit


def _detail(race: races.Race) -> Detail:
    if race.is_reuse:
        return "freed-buffer"
    return "host-access" if race.second.stream is None else "device-access"


def _tell(race: races.Race) -> None:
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
def _telling_of_checks() -> Iterator[None]:
    before = races.ledger.accesses_checked
    yield
    if races.ledger.accesses_checked > before:
        emit(RacesChecked())


def watch_races(late_stream: int | None) -> None:
    """With a late stream, work is deferred, and only the results are looked at."""
    if late_stream is None:
        races.enable(_tell)
        hooks.when_worker_is_ready(lambda worker: worker.around_forward(_telling_of_checks))
    else:
        races.enable(lambda race: None)
        hooks.when_worker_is_ready(lambda worker: setattr(streams.late, "number", late_stream))
