"""Monitors the processes that vLLM starts: their memory use, and whether they are deadlocked."""

import contextlib
import faulthandler
import multiprocessing
import os
import re
import secrets
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from ...formats.events import Deadlocked, RankStarted
from ...virtual_gpu import only_relays
from .. import blame
from . import event_log

_SECONDS_OF_IDLENESS = 10
# Below this fraction of a core the processes count as idle. The threshold is above zero because a
# waiting rank still has threads that poll.
_IDLE_SHARE = 0.25
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def _stack_file(rank: int) -> Path:
    return event_log.directory() / f"stack-{rank}.txt"


def register_rank(data_rank: int, rank: int) -> None:
    """Log the pid of the calling vLLM worker, and make it dump its stack to a file on SIGUSR2.

    Call this in the rank's own process. `data_rank` is the data-parallel rank and `rank` the global
    one, and both label the process's later events.
    """
    event_log.set_event_origin(data_rank, rank)
    faulthandler.register(signal.SIGUSR2, _stack_file(rank).open("w"))
    event_log.emit(RankStarted(pid=os.getpid()))


def _descendants() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def kill_descendants() -> None:
    """Kill every descendant of this process."""
    for process in _descendants():
        with contextlib.suppress(psutil.Error):
            process.kill()


@contextlib.contextmanager
def removing_semaphores() -> Iterator[None]:
    """Remove from /dev/shm the semaphores that this process and its children create in the block.

    A lock has a file there only so that a spawned process can open it when it starts. Python would
    remove the file on exit, but a case's processes are killed.
    """
    process: Any = multiprocessing.current_process()
    prefix = f"ehs-repro-{secrets.token_hex(8)}"
    process._config["semprefix"] = f"/{prefix}"
    try:
        yield
    finally:
        for file in Path("/dev/shm").glob(f"sem.{prefix}-*"):
            file.unlink(missing_ok=True)


def megabytes() -> int:
    """Return the MiB of memory that this process and its descendants use (their total PSS)."""
    total = 0
    for process in (psutil.Process(), *_descendants()):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total >> 20


class DeadlockWatch:
    """Detects that all of vLLM's processes have stopped using the CPU."""

    def __init__(self) -> None:
        self._since, self._used = time.monotonic(), 0.0
        self._was_runnable = False

    def are_busy(self) -> bool:
        """Return True if vLLM's other processes are using the CPU or are waiting to run.

        Once they have all been idle for `_SECONDS_OF_IDLENESS` (10 s), log a Deadlocked event with
        their stacks, and kill them.
        """
        used, now, states = 0.0, time.monotonic(), set()
        for process in (others := _descendants()):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
                states.add(process.status())
        # On an overloaded machine a busy process gets little CPU time, but it stays runnable.
        is_runnable = bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
        stays_runnable, self._was_runnable = is_runnable and self._was_runnable, is_runnable
        has_worked = abs(used - self._used) > _IDLE_SHARE * max(now - self._since, 5)
        if not others or stays_runnable or has_worked:
            self._since, self._used = now, used
            return bool(others)
        if now - self._since > _SECONDS_OF_IDLENESS:
            event_log.emit(Deadlocked(stacks=_stacks()))
            kill_descendants()
            self._since = now
        return False


def _stacks() -> dict[str, list[str]]:
    """Return the stack of each rank's main thread, keyed by rank."""
    ranks = {e.rank: e.pid for e in event_log.read() if isinstance(e, RankStarted)}
    alive = {process.pid for process in _descendants()}
    for pid in alive.intersection(ranks.values()):
        os.kill(pid, signal.SIGUSR2)
    time.sleep(1)
    # faulthandler prints the oldest thread last, and that is the main thread.
    dumps = {rank: _stack_file(rank).read_text().split("\n\n")[-1] for rank in sorted(ranks)}
    return {
        str(rank): [
            f"{blame.place(file, int(line))} in {function}"
            for file, line, function in _FRAME.findall(dump)
            if not only_relays(file)
        ]
        for rank, dump in dumps.items()
    }
