"""Starts the real `vllm serve` in a process that has the patches and monitoring hooks."""

import functools
import json
import logging
import multiprocessing
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...cases import Case
from ...formats.protocol import CHANGES_FILE
from ...system.redaction import redact
from ...virtual_gpu import Role, declare_role
from ..errors import ServerError
from ..process import inheritance
from ..process.fork_server import exit_after
from . import releases, serve_merging, storage

declare_role(__file__, Role.RELAY)

HOST = "127.0.0.1"
MODEL_NAME = "model"
_ALWAYS_OURS = (
    *("model_tag", "load_format", "skip_tokenizer_init", "host", "port", "served_model_name"),
    *("api_server_count", "kv_cache_memory_bytes", "gpu_memory_utilization", "max_model_len"),
    *("speculative_config", "kv_transfer_config"),
)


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


def own_words(arguments: dict[str, Any], port: int) -> list[str]:
    """Return ehs-repro's arguments of the `vllm` command, for these engine `arguments`."""
    address = {"host": HOST, "port": port, "served_model_name": MODEL_NAME}
    # Use one API server. vLLM always spawns additional ones, and each would import vLLM again.
    return command_line(arguments | address | {"api_server_count": 1})


def forced_arguments(case: Case) -> set[str]:
    """Return the arguments for which ehs-repro's value replaces the one in the `[serve]` table."""
    return {*_ALWAYS_OURS, *case.engine}


class Server:
    """A `vllm serve` process on a loopback port. The constructor waits until it is listening."""

    def __init__(self, arguments: dict[str, Any], case: Case, folder: Path) -> None:
        """Serve with the engine `arguments`, merged into those of the case's `[serve]` table.

        How that changed the table's arguments is saved in the job's `folder`.
        """
        self._reservation = _reserve_a_port()
        self.port: int = self._reservation.getsockname()[1]
        words = own_words(arguments, self.port)
        parse = functools.partial(_final_arguments, words, case, folder)
        parsed = parse()  # A wrong argument raises ValueError in this process.
        self.has_locks_turned_off = storage.has_locks_turned_off(parsed.kv_transfer_config)
        pid = _start(parsed, parse)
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


def _final_arguments(words: list[str], case: Case, folder: Path) -> Any:
    """Return the server's parsed arguments, given ehs-repro's own `words`."""
    own = _parse(words)
    if not (line := case.serve):
        return own
    previous = Path.cwd()
    os.chdir(line.directory)
    try:
        users = _parse(["serve", *line.arguments])
    finally:
        os.chdir(previous)
    forced = forced_arguments(case)
    final = serve_merging.merged(users, own, _parse(["serve"]), forced, line.left_out)
    changes = serve_merging.changes_between(users, final)
    (folder / CHANGES_FILE).write_text(redact(json.dumps(changes, indent=1)))
    final.working_directory = line.directory
    return final


def _start(parsed: Any, parse: Callable[[], Any]) -> int:
    """Start the server with the `parsed` arguments, and return its pid.

    A spawned process does not inherit them, so it calls `parse` to get them.
    """
    sys.stdout.flush()
    if inheritance.uses_spawn():
        process = multiprocessing.get_context("spawn").Process(
            target=_parse_and_serve, args=[parse]
        )
        process.start()
        assert process.pid
        return process.pid
    if (pid := os.fork()) == 0:
        exit_after(lambda: _serve(parsed))
    return pid


def _parse_and_serve(parse: Callable[[], Any]) -> None:
    exit_after(lambda: _serve(parse()))


def _serve(parsed: Any) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand

    os.chdir(vars(parsed).pop("working_directory", "."))
    try:
        ServeSubcommand().validate(parsed)
        ServeSubcommand.cmd(parsed)
    except Exception:
        logging.getLogger("vllm").exception("The server has stopped.")
