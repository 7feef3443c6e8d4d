"""Observers: hooks inside vLLM's processes that log events, which are checked after the run."""

from pathlib import Path

from ...formats.events import Reached
from ...formats.protocol import Job
from ...virtual_gpu import code_paths
from ..compat import drafting, hooks
from ..process import mooncake_store, ranks
from ..process.event_log import emit
from .backends import watch_code_paths
from .cache import CacheObserver
from .captures import CaptureObserver
from .connectors import watch_loads, watch_saves, watch_threads
from .drafts import DraftObserver
from .metadata import MetadataObserver
from .races import watch_races
from .recurrent import watch_states
from .replays import watch_replays
from .right_drafts import RightDrafts
from .schedule import ScheduleObserver


def attach(job: Job) -> None:
    """Hook into vLLM to log its scheduling, cache writes, drafts and races, as the job needs.

    Call this after the patches are applied and before the engine is built.
    """
    case, trace, late_stream = job.case, job.trace, job.late_stream
    compiler_passes: set[str] = set()

    def watch(worker: hooks.Worker) -> None:
        emit(worker.describe())
        watch_code_paths(worker, compiler_passes)
        watch_replays(worker)
        # This job delays one CUDA stream on purpose. The other observers read device memory, which
        # would force that stream to run, so they are left out.
        if late_stream is not None:
            return
        watch_states(worker)
        worker.before_dummy_batch(lambda: emit(Reached(condition="dummy-batch")))
        if case.extracts and (worker.holds_states or case.size_of("pipeline") == 1):
            CacheObserver(worker, trace)
        if case.extracts and case.has_architecture and worker.is_eager:
            CaptureObserver(worker)

    code_paths.clear()  # What vLLM asked for while it was imported does not concern this case.
    if job.uses_mooncake:
        code_paths.not_exercised.add(mooncake_store.NOT_EXERCISED)
    if case.races:
        watch_races(late_stream)
    if case.invariants and late_stream is None:
        MetadataObserver()
    if case.invariants and case.extracts:
        watch_saves()
    if job.adds_a_connector:
        watch_loads()
        watch_threads()
    if drafts := case.real_drafts:
        choose = RightDrafts(Path(job.directory), drafts).choose
        drafting.when_drafter_is_loaded(lambda each: DraftObserver(each, drafts, emit, choose))
    hooks.when_worker_starts(ranks.register_rank)
    hooks.when_compiler_pass_matches(compiler_passes.add)
    hooks.when_scheduler_is_built(lambda each: ScheduleObserver(each, case.invariants))
    hooks.when_worker_is_ready(watch)
