"""Forks children from the process that has imported vLLM."""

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

_POLL_SECONDS = 0.005  # The next case waits for the last one's end to be seen.


def exit_after(work: Callable[[], object]) -> NoReturn:
    """End a forked process without returning into its parent's stack."""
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
    """Fork once for each set of pipes received, and write back how each child ended."""
    control = socket.socket(fileno=control_fd)
    status_pipes: dict[int, int] = {}
    gc.freeze()  # Otherwise each child's collections walk, and so copy, the whole heap.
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
                # What it has started would keep its output open, and so hide that it has ended.
                with suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                _report(status_pipes.pop(pid), os.waitstatus_to_exitcode(ended[1]))


def _become_child(stdin: int, output: int, lifeline: int) -> None:
    os.setsid()
    arm(lifeline, os.getpid())
    for pipe, standard in ((stdin, 0), (output, 1), (output, 2)):
        os.dup2(pipe, standard)
    os.close(stdin)
    os.close(output)


def _report(pipe: int, status: int) -> None:
    try:
        os.write(pipe, str(status).encode())
    except BrokenPipeError:
        pass  # The controller had its answer and has moved on.
    finally:
        os.close(pipe)
