"""Makes sure that child processes die when ehs-repro's command-line process does.

That process holds the write end of a pipe, the "lifeline", that carries no data. When that end
closes, for any reason, the kernel sends SIGKILL to the child's process group.
"""

import fcntl
import os
import select
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any


def arm(read_end: int, group: int) -> None:
    """Ask the kernel to kill the process group `group` when the pipe's write end closes.

    This works even if the process that holds the write end is killed with SIGKILL, or the group is
    stuck in C code. If the write end is already closed, kill the group now.
    """
    fcntl.fcntl(read_end, fcntl.F_SETOWN, -group)
    fcntl.fcntl(read_end, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(read_end, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([read_end], [], [], 0)[0]:
        os.killpg(group, signal.SIGKILL)


def start(
    command: Sequence[object], pass_fds: Sequence[int] = (), **options: Any
) -> tuple["subprocess.Popen[Any]", int]:
    """Start a process in a new process group, and return it with the write end of a pipe.

    The whole group is killed when that file descriptor closes, which includes when this process
    dies.
    """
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
    """Start a process, and kill its whole process group when the block ends."""
    process, write_end = start(command, **options)
    with process:
        try:
            yield process
        finally:
            os.close(write_end)
