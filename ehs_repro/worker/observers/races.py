"""What the virtual GPU's race checker finds."""

from ...formats.events import Raced
from ...virtual_gpu.cuda import races, streams
from ..blame import place
from ..compat import hooks
from ..event_log import emit


def _tell(race: races.Race) -> None:
    source, stream = place(*race.second.site), race.first.stream or 0
    emit(Raced(message=race.describe(place), source=source, stream=stream))


def watch_races(late_stream: int | None) -> None:
    """With a late stream, work is deferred, and only the results are looked at."""
    races.enable(_tell if late_stream is None else lambda race: None)
    if late_stream is not None:
        hooks.when_worker_is_ready(lambda worker: setattr(streams.late, "number", late_stream))
