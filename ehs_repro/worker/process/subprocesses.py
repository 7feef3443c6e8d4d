"""Runs reference models in subprocesses, where the code under test cannot modify them.

A reference model computes the values that vLLM's output is compared with. vLLM modifies
Transformers' classes in place, and a patch may modify anything. So Transformers models are built in
children of the reference server, a fork server that starts before vLLM is imported.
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
from . import inheritance
from .fork_server import exit_after

declare_role(__file__, Role.OVERHEAD)

_server_socket: socket.socket | None = None


class SubprocessError(Exception):
    """The subprocess of a reference model exited, or raised an exception of an unexpected type."""


def start_reference_server() -> None:
    """Start the fork server whose children build Transformers models. Call before importing vLLM.

    This process and all of its later forks can use the server. It exits once they have all exited.
    """
    global _server_socket
    _server_socket, server_end = socket.socketpair()
    _run_detached(lambda: _run_reference_server(server_end))
    server_end.close()


def _run_detached(work: Callable[[], None]) -> None:
    """Run `work` in a process that is not a descendant of this one.

    Forking twice detaches the process. Otherwise it would be measured and killed along with the
    processes that vLLM starts.
    """
    sys.stdout.flush()
    if (intermediate := os.fork()) == 0:
        if os.fork() == 0:
            exit_after(work)
        os._exit(0)
    os.waitpid(intermediate, 0)


def _redirect_output(path: str) -> None:
    """Redirect stdout and stderr to `path`, and stdin to /dev/null.

    The command-line process detects a dead worker by the end of its output, so a subprocess must
    not keep the worker's pipes open.
    """
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
    for standard in (1, 2):
        os.dup2(output, standard)


def _run_reference_server(requests: socket.socket) -> None:
    """Fork a child to serve each connection received on `requests`, with `import vllm` blocked."""
    assert _server_socket and "vllm" not in sys.modules
    sys.modules["vllm"] = None  # type: ignore[assignment]
    _server_socket.close()
    _redirect_output(os.devnull)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 1)[1]:
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            exit_after(lambda: _serve(Connection(descriptors[0])))
        os.close(descriptors[0])


def _serve(connection: Connection) -> None:
    """Build an object, and answer requests for its attributes and methods until EOF.

    The request `__init__` builds the object, and `__dir__` lists methods. Any other request is the
    dotted name of an attribute to read or, if it has arguments, to call.
    """
    root = None
    with suppress(EOFError):
        while True:
            name, arguments, expected = pickle.loads(connection.recv_bytes())
            answer = error = stack = None
            try:
                if name == "__init__":
                    root = arguments[0](*arguments[1:])
                elif name == "__dir__":
                    part = functools.reduce(getattr, arguments, root)
                    answer = [each for each in dir(part) if callable(getattr(part, each))]
                else:
                    member = operator.attrgetter(name)(root)
                    answer = member if arguments is None else member(*arguments)
            except Exception as raised:
                unexpected = SubprocessError(
                    f"computing the expected values raised {type(raised).__name__}: {raised}"
                )
                error = raised if isinstance(raised, expected) else unexpected
                stack = traceback.format_exc()
            connection.send_bytes(pickle.dumps((answer, error, stack)))


def in_clean_subprocess(
    make: Callable[..., object], *arguments: object, expected: tuple[type, ...] = ()
) -> "SubprocessProxy":
    """Call `make(*arguments)` in a subprocess without vLLM, and return a proxy for the result.

    Exceptions of the `expected` types keep their type. Any other becomes a SubprocessError.
    """
    assert _server_socket, "call start_reference_server() before importing vLLM"
    local, remote = socket.socketpair()
    with remote:
        socket.send_fds(_server_socket, [b"f"], [remote.fileno()])
    return _build_remotely(Connection(local.detach()), (make, *arguments), expected)


def in_a_fork(
    log: str, make: Callable[..., object], *arguments: object, expected: tuple[type, ...] = ()
) -> "SubprocessProxy":
    """Call `make(*arguments)` in a fork of this process, and return a proxy for the result.

    The fork inherits vLLM and the patches applied so far, and prints to the file `log`. Exceptions
    of the `expected` types keep their type. Any other becomes a SubprocessError.

    Where vLLM spawns its processes, as on a real GPU, the fork becomes a new interpreter that
    repeats the set-up so far. It can then use CUDA even if this process has initialized it.
    """
    local, remote = socket.socketpair()

    def serve() -> None:
        local.close()
        _redirect_output(log)
        if inheritance.uses_spawn():
            remote.set_inheritable(True)
            code = f"import {__name__} as module; module._set_up_and_serve({remote.fileno()})"
            os.execv(sys.executable, [sys.executable, "-c", code])
        _serve(Connection(remote.detach()))

    with remote:
        _run_detached(serve)
    connection = Connection(local.detach())
    if inheritance.uses_spawn():
        connection.send((sys.path, inheritance.pickled_steps()))
    return _build_remotely(connection, (make, *arguments), expected)


def _set_up_and_serve(descriptor: int) -> None:
    """Receive the parent's import path and set-up steps, run the steps, and answer requests."""
    connection = Connection(descriptor)
    sys.path[:], steps = connection.recv()
    inheritance.run_steps(steps)
    exit_after(lambda: _serve(connection))


def _build_remotely(
    connection: Connection, call: tuple[object, ...], expected: tuple[type, ...]
) -> "SubprocessProxy":
    """Run `call`, a (function, *arguments) tuple, in the subprocess, and proxy its result."""
    ask = functools.partial(_ask, connection, expected)
    ask("__init__", call)
    return SubprocessProxy(ask)


def _ask(
    connection: Connection,
    expected: tuple[type, ...],
    name: str,
    arguments: tuple[object, ...] | None,
) -> Any:
    """Send one request to the subprocess, and return its answer or raise its exception.

    `name` is the dotted name of a method to call with `arguments`, or of an attribute to read if
    `arguments` is None. Exceptions of the `expected` types keep their type. Any other becomes a
    SubprocessError.
    """
    try:
        connection.send_bytes(pickle.dumps((name, arguments, expected)))
        answer, error, stack = pickle.loads(connection.recv_bytes())
    except (EOFError, ConnectionError):
        raise SubprocessError("the subprocess that computes the expected values exited") from None
    if error:
        print(stack, file=sys.stderr)
        raise error
    return answer


class SubprocessProxy:
    """A proxy for an object in a subprocess, which forwards attribute reads and method calls.

    `path` is the chain of attribute names from the subprocess's root object to the proxied one.
    """

    def __init__(self, ask: Callable[..., Any], *path: str) -> None:
        self._ask, self._path = ask, path
        self._methods = ask("__dir__", path)

    def part(self, name: str) -> "SubprocessProxy":
        """Return a proxy for the attribute `name`, instead of a copy of its value."""
        return SubprocessProxy(self._ask, *self._path, name)

    def __getattr__(self, name: str) -> Any:
        dotted_name = ".".join([*self._path, name])
        if name in self._methods:
            return lambda *arguments: self._ask(dotted_name, arguments)
        return self._ask(dotted_name, None)
