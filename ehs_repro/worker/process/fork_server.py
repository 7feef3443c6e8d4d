"""The fork server, which imports vLLM once and forks a child process for each job."""

import gc
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ...formats.protocol import READY
from ...system.lifeline import arm

# The poll interval is short because the next case cannot start until a child's exit is noticed.
_POLL_SECONDS = 0.005


def exit_after(work: Callable[[], object]) -> NoReturn:
    """Run `work`, and then exit this process, with status 1 if `work` raised.

    This does not fork. Call it in a newly forked child, so that the child never returns into the
    parent's code.
    """
    status = 1
    try:
        work()
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(status)


def serve_forks(control_fd: int, work: Callable[[], None]) -> None:
    """Fork a child that runs `work` for each request on the control socket, until it closes.

    A request carries four pipes: the child's stdin, its output, its lifeline (a pipe whose closing
    kills the child), and a pipe to which this function writes the child's exit status. When a child
    exits, the rest of its process group is killed.
    """
    control = socket.socket(fileno=control_fd)
    status_pipes: dict[int, int] = {}
    # Without this, garbage collection in each child would touch, and so copy, the whole heap.
    gc.freeze()
    print(READY, flush=True)
    while True:
        if select.select([control], [], [], _POLL_SECONDS if status_pipes else None)[0]:
            _, pipes, _, _ = socket.recv_fds(control, 1, 4)
            if not pipes:
                return
            *child_pipes, status = pipes
            if (pid := os.fork()) == 0:
                for unused in (control.detach(), status, *status_pipes.values()):
                    os.close(unused)
                _become_child(*child_pipes)
                exit_after(work)
            status_pipes[pid] = status
            for pipe in child_pipes:
                os.close(pipe)
        for pid in list(status_pipes):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                # Kill the child's descendants. They would keep its output pipe open, and the
                # controller would not see that the child has exited.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                _write_exit_status(status_pipes.pop(pid), os.waitstatus_to_exitcode(ended[1]))


def _become_child(stdin: int, output: int, lifeline: int) -> None:
    """Start a new session, and redirect the standard streams to the `stdin` and `output` pipes.

    Also ask the kernel to kill this process group when the other end of the `lifeline` pipe closes.
    """
    os.setsid()
    arm(lifeline, os.getpid())
    for pipe, standard in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(pipe, standard)
    os.close(stdin)
    os.close(output)


def _write_exit_status(pipe: int, status: int) -> None:
    # The pipe is broken if the controller already has its answer and has closed it.
    with suppress(BrokenPipeError):
        os.write(pipe, str(status).encode())
    os.close(pipe)
