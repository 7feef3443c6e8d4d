"""Starts the real `vllm serve` in a process that has the patches and monitoring hooks."""

import json
import logging
import multiprocessing
import os
import socket
import sys
import time
from typing import Any

from ...virtual_gpu import Role, declare_role
from ..errors import ServerError
from ..process import inheritance
from ..process.fork_server import exit_after
from . import releases

declare_role(__file__, Role.RELAY)

HOST = "127.0.0.1"
MODEL_NAME = "model"


def command_line(arguments: dict[str, Any]) -> list[str]:
    """Convert engine keyword arguments to the arguments of the `vllm` command."""
    words = ["serve", arguments["model"]]
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            if value or name != "disable_log_stats":  # vLLM has no --no-disable-log-stats flag.
                words.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, list):
            words += [f"--{flag}", *map(str, value)]
        elif name != "model":
            words += [f"--{flag}", json.dumps(value) if isinstance(value, dict) else str(value)]
    return words


class Server:
    """A `vllm serve` process on a loopback port. The constructor waits until it is listening."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._reservation = _reserve_a_port()
        self.port: int = self._reservation.getsockname()[1]
        # Use one API server. vLLM always spawns additional ones, and each would import vLLM again.
        own = {"host": HOST, "port": self.port, "served_model_name": MODEL_NAME}
        words = command_line(arguments | own | {"api_server_count": 1})
        pid = _start(words)
        while not self._is_listening():
            if os.waitpid(pid, os.WNOHANG)[0]:
                raise ServerError("vllm serve exited before it started to accept connections")
            time.sleep(0.05)

    def _is_listening(self) -> bool:
        with socket.socket() as connection:
            return connection.connect_ex((HOST, self.port)) == 0


def _reserve_a_port() -> socket.socket:
    """Return a socket that is bound to a free port but does not listen.

    While the socket is open, no other case is given the port, and vLLM can still bind to it.
    """
    reservation = socket.socket()
    reservation.bind((HOST, 0))
    for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
        reservation.setsockopt(socket.SOL_SOCKET, option, 1)
    return reservation


def _refuse(message: str) -> None:
    raise ValueError(message)


def _parse(words: list[str]) -> Any:
    parser, serve = releases.serve_parser()
    parser.error = serve.error = _refuse
    return parser.parse_args(words)


def _start(words: list[str]) -> int:
    """Start the server with these arguments, and return its pid.

    The arguments are parsed here first, so that a wrong one raises ValueError in this process.
    """
    parsed = _parse(words)
    sys.stdout.flush()
    if inheritance.uses_spawn():
        process = multiprocessing.get_context("spawn").Process(
            target=_parse_and_serve, args=[words]
        )
        process.start()
        assert process.pid
        return process.pid
    if (pid := os.fork()) == 0:
        exit_after(lambda: _serve(parsed))
    return pid


def _parse_and_serve(words: list[str]) -> None:
    exit_after(lambda: _serve(_parse(words)))


def _serve(parsed: Any) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand

    try:
        ServeSubcommand().validate(parsed)
        ServeSubcommand.cmd(parsed)
    except Exception:
        logging.getLogger("vllm").exception("The server has stopped.")
