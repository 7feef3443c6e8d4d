"""Objects that live in a process which vLLM has never been in.

vLLM changes Transformers' classes in place, and a patch may change anything. So the
references are built by a keeper that is forked before vLLM is imported.
"""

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

from .processes import exit_after

_to_keeper: socket.socket | None = None


class ApartError(Exception):
    """The process of a reference has ended, or raised what nobody expects."""


def start_keeper() -> None:
    """Every later fork of this process can use it. It ends when they all have."""
    global _to_keeper
    _to_keeper, keepers_end = socket.socketpair()
    if (between := os.fork()) == 0:
        if os.fork() == 0:  # Twice, or it would be counted and ended with vLLM's own children.
            exit_after(lambda: _keep(keepers_end))
        os._exit(0)
    os.waitpid(between, 0)
    keepers_end.close()


def _keep(requests: socket.socket) -> None:
    assert _to_keeper and "vllm" not in sys.modules
    sys.modules["vllm"] = None  # type: ignore[assignment]
    _to_keeper.close()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for standard in (0, 1, 2):  # The controller tells by the end of the output that a worker died.
        os.dup2(nowhere, standard)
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
                    answer = [each for each in dir(kept) if callable(getattr(kept, each))]
                else:
                    member = getattr(kept, name)
                    answer = member if arguments is None else member(*arguments)
            except Exception as raised:
                unexpected = ApartError(f"a reference raised {type(raised).__name__}: {raised}")
                error = raised if isinstance(raised, expected) else unexpected
                stack = traceback.format_exc()
            connection.send_bytes(pickle.dumps((answer, error, stack)))


class Apart:
    """Stands for what `make` returns. Errors of the `expected` kinds keep their type."""

    def __init__(
        self, make: Callable[..., object], *arguments: object, expected: tuple[type, ...] = ()
    ) -> None:
        assert _to_keeper, "start_keeper comes before the import of vLLM"
        ours, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_to_keeper, [b"f"], [theirs.fileno()])
        self._connection, self._expected = Connection(ours.detach()), expected
        self._methods = self._ask("__init__", (make, *arguments))

    def __getattr__(self, name: str) -> Any:
        if name in self._methods:
            return lambda *arguments: self._ask(name, arguments)
        return self._ask(name, None)

    def _ask(self, name: str, arguments: tuple[object, ...] | None) -> Any:
        try:
            self._connection.send_bytes(pickle.dumps((name, arguments, self._expected)))
            answer, error, stack = pickle.loads(self._connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise ApartError("the process of the reference has ended") from None
        if error:
            print(stack, file=sys.stderr)
            raise error
        return answer
