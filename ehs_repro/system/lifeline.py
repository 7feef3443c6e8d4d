"""Ties a process group's life to the controller's, through a pipe that carries no data."""

import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def arm(read_end: int, group: int) -> None:
    """Have the kernel kill `group` when the pipe's write end closes.

    That works when the controller is killed outright, and when the group is stuck in C.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([read_end], [], [], 0)[0]:
        os.killpg(group, signal.SIGKILL)


def start(
    command: Sequence[object], pass_fds: Sequence[int] = (), **options: Any
) -> tuple["subprocess.Popen[Any]", int]:
    """A process in a group of its own, and the descriptor whose closing kills it."""
    read_end, write_end = os.pipe()
    try:
        process = subprocess.Popen(
            [str(word) for word in command],
            pass_fds=(read_end, *pass_fds),
            start_new_session=True,
            **options,
        )
        arm(read_end, process.pid)
    except BaseException:
        os.close(write_end)
        raise
    finally:
        os.close(read_end)
    return process, write_end


@contextmanager
def running(command: Sequence[object], **options: Any) -> Iterator["subprocess.Popen[Any]"]:
    """Neither the process nor anything that it starts outlives the block."""
    process, write_end = start(command, **options)
    with process:
        try:
            yield process
        finally:
            os.close(write_end)
