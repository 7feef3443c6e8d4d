"""Objects that live in a process of their own, where nothing under test can change them.

vLLM changes Transformers' classes in place, and a patch may change anything. So Transformers'
models are built by a keeper that is forked before vLLM is imported.
"""

import functools
import operator
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from ...virtual_gpu import Role, declare_role
from .fork_server import exit_after

declare_role(__file__, Role.OVERHEAD)

_to_keeper: socket.socket | None = None


class ApartError(Exception):
    """The process of a reference has ended, or raised what nobody expects."""


def start_keeper() -> None:
    """Every later fork of this process can use it. It ends when they all have."""
    global _to_keeper
    _to_keeper, keepers_end = socket.socketpair()
    _detached(lambda: _keep(keepers_end))
    keepers_end.close()


def _detached(work: Callable[[], None]) -> None:
    """It forks twice, or it would be counted and ended with vLLM's own children."""
    sys.stdout.flush()
    if (between := os.fork()) == 0:
        if os.fork() == 0:
            exit_after(work)
        os._exit(0)
    os.waitpid(between, 0)


def _print_to(path: str) -> None:
    """The controller tells by the end of its output that a worker has died."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for standard in (1, 2):
        os.dup2(output, standard)


def _keep(requests: socket.socket) -> None:
    assert _to_keeper and "vllm" not in sys.modules
    sys.modules["vllm"] = None  # type: ignore[assignment]
    _to_keeper.close()
    _print_to(os.devnull)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            exit_after(lambda: _serve(Connection(descriptors[0])))
        os.close(descriptors[0])


def _serve(connection: Connection) -> None:
    """Builds the object, and then answers each request with a value or an error."""
    kept = None
    with suppress(EOFError):
        while True:
            name, arguments, expected = pickle.loads(connection.recv_bytes())
            answer = error = stack = None
            try:
                if name == "__init__":
                    kept = arguments[0](*arguments[1:])
                elif name == "__dir__":
                    part = functools.reduce(getattr, arguments, kept)
                    answer = [each for each in dir(part) if callable(getattr(part, each))]
                else:
                    member = operator.attrgetter(name)(kept)
                    answer = member if arguments is None else member(*arguments)
            except Exception as raised:
                unexpected = ApartError(f"a reference raised {type(raised).__name__}: {raised}")
                error = raised if isinstance(raised, expected) else unexpected
                stack = traceback.format_exc()
            connection.send_bytes(pickle.dumps((answer, error, stack)))


def in_the_keeper(
    make: Callable[..., object], *arguments: object, expected: tuple[type, ...] = ()
) -> "Apart":
    """What `make` returns, in a process that vLLM has never been in."""
    assert _to_keeper, "start_keeper comes before the import of vLLM"
    ours, theirs = socket.socketpair()
    with theirs:
        socket.send_fds(_to_keeper, [b"f"], [theirs.fileno()])
    return _made(Connection(ours.detach()), (make, *arguments), expected)


def in_a_fork(
    log: str, make: Callable[..., object], *arguments: object, expected: tuple[type, ...] = ()
) -> "Apart":
    """What `make` returns, in a copy of this process as it is now."""
    ours, theirs = socket.socketpair()

    def serve() -> None:
        ours.close()
        _print_to(log)
        _serve(Connection(theirs.detach()))

    with theirs:
        _detached(serve)
    return _made(Connection(ours.detach()), (make, *arguments), expected)


def _made(connection: Connection, call: tuple[object, ...], expected: tuple[type, ...]) -> "Apart":
    ask = functools.partial(_ask, connection, expected)
    ask("__init__", call)
    return Apart(ask)


def _ask(
    connection: Connection,
    expected: tuple[type, ...],
    name: str,
    arguments: tuple[object, ...] | None,
) -> Any:
    """Errors of the `expected` kinds keep their type."""
    try:
        connection.send_bytes(pickle.dumps((name, arguments, expected)))
        answer, error, stack = pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise ApartError("the process of the reference has ended") from None
    if error:
        print(stack, file=sys.stderr)
        raise error
    return answer


class Apart:
    """Stands for an object in another process. `path` leads from that object to a part of it."""

    def __init__(self, ask: Callable[..., Any], *path: str) -> None:
        self._ask, self._path = ask, path
        self._methods = ask("__dir__", path)

    def part(self, name: str) -> "Apart":
        return Apart(self._ask, *self._path, name)

    def __getattr__(self, name: str) -> Any:
        whole = ".".join([*self._path, name])
        if name in self._methods:
            return lambda *arguments: self._ask(whole, arguments)
        return self._ask(whole, None)
