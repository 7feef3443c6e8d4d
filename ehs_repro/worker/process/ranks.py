"""vLLM's other processes: how much memory they take, and whether they are deadlocked."""

import contextlib
import faulthandler
import os
import re
import signal
import time
from pathlib import Path

import psutil

from ...formats.events import Deadlocked, RankStarted
from ...virtual_gpu import only_relays
from .. import blame
from . import event_log

_SECONDS_OF_IDLENESS = 10
_IDLE_SHARE = 0.25  # Of a core. A rank that only waits has threads that poll.
_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')


def enlist(data_rank: int, rank: int) -> None:
    """In a rank's own process, which inherits the case's folder as its own."""
    event_log.speak_for(data_rank, rank)
    faulthandler.register(signal.SIGUSR2, Path(f"stack-{rank}.txt").open("w"))  # noqa: SIM115
    event_log.emit(RankStarted(pid=os.getpid()))


def _others() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


def end_others() -> None:
    for process in _others():
        with contextlib.suppress(psutil.Error):
            process.kill()


def megabytes() -> int:
    """Of all of them together, with a shared page counted once."""
    total = 0
    for process in (psutil.Process(), *_others()):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total >> 20


class DeadlockWatch:
    def __init__(self) -> None:
        self._since, self._used = time.monotonic(), 0.0
        self._wanted_a_core = False

    def are_busy(self) -> bool:
        """Once they have all been idle for long, this reports their stacks and ends them."""
        used, now, states = 0.0, time.monotonic(), set()
        for process in (others := _others()):
            with contextlib.suppress(psutil.Error):
                used += sum(process.cpu_times()[:2])
                states.add(process.status())
        # On a crowded machine a busy process gets little time, but it never stops asking.
        wants_a_core = bool(states & {psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP})
        keeps_asking, self._wanted_a_core = wants_a_core and self._wanted_a_core, wants_a_core
        has_worked = abs(used - self._used) > _IDLE_SHARE * max(now - self._since, 5)
        if not others or keeps_asking or has_worked:
            self._since, self._used = now, used
            return bool(others)
        if now - self._since > _SECONDS_OF_IDLENESS:
            event_log.emit(Deadlocked(stacks=_stacks()))
            end_others()
            self._since = now
        return False


def _stacks() -> dict[str, list[str]]:
    ranks = {e.rank: e.pid for e in event_log.read() if isinstance(e, RankStarted)}
    alive = {process.pid for process in _others()}
    for pid in alive.intersection(ranks.values()):
        os.kill(pid, signal.SIGUSR2)
    time.sleep(1)
    # The main thread is the oldest, and so the last.
    dumps = {
        rank: Path(f"stack-{rank}.txt").read_text().split("\n\n")[-1] for rank in sorted(ranks)
    }
    return {
        str(rank): [
            f"{blame.place(file, int(line))} in {function}"
            for file, line, function in _FRAME.findall(dump)
            if not only_relays(file)
        ]
        for rank, dump in dumps.items()
    }
