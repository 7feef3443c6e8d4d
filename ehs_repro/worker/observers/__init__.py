"""Watch vLLM from whichever process they are in. They only emit events."""

from ...cases import Case
from ..compat import hooks
from ..event_log import emit
from .cache import CacheObserver
from .captures import CaptureObserver
from .recurrent import watch_states
from .replays import watch_replays
from .schedule import ScheduleObserver


def attach(case: Case, trace: bool) -> None:
    """Before the engine is built, and after the patches."""

    def watch(worker: hooks.Worker) -> None:
        emit(worker.describe())
        watch_replays(worker)
        watch_states(worker)
        if case.extracts:
            CacheObserver(worker, trace)
        if case.extracts and case.has_architecture and worker.is_eager:
            CaptureObserver(worker)

    hooks.when_scheduler_is_built(ScheduleObserver)
    hooks.when_worker_is_ready(watch)
