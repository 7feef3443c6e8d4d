"""Reads what a connector saved, as the release's own client does, and as soon as it may."""

import fcntl
import hashlib
import importlib
import itertools
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from ....errors import InputError
from ....formats.protocol import Connector
from ...compat import storage as layout
from ...judge.records import Files, Lock, Look, Saved
from .expected_outputs import Call, Ticket

_SECONDS_FOR_LAST_WRITES = 10
_MOST_WATCHED = 8


class Client:
    def __init__(self, storage: Path, connector: Connector | None) -> None:
        self._storage = storage
        self._outside = _import_reader(connector) if connector else None
        self._waiting: dict[Ticket, Path] = {}
        self._first: dict[Ticket, Look] = {}
        self._looking = threading.Lock()

    def receive(self, call: Call, told: list[dict[str, Any]]) -> None:
        """`told` has every `kv_transfer_params` of its reply."""
        paths = layout.paths_in(told)
        named = {layout.sequence_name(path.name): path for path in paths}
        for ticket in call.tickets:
            ticket.transfer_params = told[-1] if told else {}
            ticket.path = named.get(ticket.name) if call.tickets[1:] else next(iter(paths), None)
            if ticket.path and not self._outside:
                with self._looking:
                    self._waiting[ticket] = ticket.path
        self._look_for(call.tickets)

    def look(self) -> None:
        """Read each file whose lock no longer stops a client. It never blocks on one."""
        with self._looking:
            longest_waiting = [*itertools.islice(self._waiting, _MOST_WATCHED)]
        self._look_for(longest_waiting)

    def _look_for(self, tickets: list[Ticket]) -> None:
        with self._looking:
            for ticket in tickets:
                path = self._waiting.get(ticket)
                if path and (seen := _look_at(path)[0]).lock != "held":
                    self._first[ticket] = seen
                    del self._waiting[ticket]

    def collect(self, tickets: list[Ticket], engine_died: bool = False) -> Files:
        """A dead engine owes nothing more, so only what was already delivered is read."""
        if self._outside:
            found = {t: self._ask_reader(t) for t in tickets if t.finished and not engine_died}
        elif engine_died:
            found = {ticket: self._read(ticket, 0) for ticket in tickets if ticket in self._first}
        else:
            deadline = time.monotonic() + _SECONDS_FOR_LAST_WRITES
            found = {ticket: self._read(ticket, deadline) for ticket in tickets}
        saved = {ticket.name: each for ticket, each in found.items() if each}
        owned = {
            file
            for each in saved.values()
            if each.path
            for file in layout.files_of(Path(each.path))
        }
        everything = () if self._outside or engine_died else self._storage.rglob("*")
        strays = sorted(file.name for file in everything if file not in owned and not file.is_dir())
        self._waiting.clear()
        self._first.clear()
        return Files(saved, strays, layout.saves_output_rows())

    def _read(self, ticket: Ticket, deadline: float) -> Saved | None:
        # Whoever reads the folder will find a file that no client was told of.
        path = ticket.path or layout.left_behind(self._storage, ticket.name)
        if path is None:
            return None
        last, data = _look_at(path)
        while last.lock == "held" and time.monotonic() < deadline:
            time.sleep(0.01)
            last, data = _look_at(path)
        looks: dict[str, Any] = {
            "first": self._first.get(ticket),
            "last": last,
            "was_told": bool(ticket.path),
        }
        try:
            return Saved(str(path), None if data is None else load(data), **looks)
        except Exception as error:
            return Saved(str(path), unreadable=f"{type(error).__name__}: {error}", **looks)

    def _ask_reader(self, ticket: Ticket) -> Saved | None:
        assert self._outside
        path = ticket.transfer_params.get("hidden_states_path")
        try:
            given = self._outside(ticket.name, ticket.transfer_params, self._storage)
            if given is None:
                return None
            tensors = {
                key: torch.as_tensor(given[key]).cpu() for key in layout.KEYS if key in given
            }
            return Saved(path, tensors, is_outside=True)
        except FileNotFoundError:
            return None
        except Exception as error:
            return Saved(path, unreadable=f"{type(error).__name__}: {error}")


def _try_lock(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    finally:
        os.close(descriptor)


def _look_at(path: Path) -> tuple[Look, bytes | None]:
    lock: Lock = "none"
    if lock_path := layout.lock_of(path):
        try:
            _try_lock(lock_path)
            lock = "granted"
        except FileNotFoundError:
            lock = "missing"
        except BlockingIOError:
            return Look("held", None), None
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return Look(lock, None), None
    return Look(lock, hashlib.sha1(data).hexdigest()), data


def _import_reader(connector: Connector) -> Callable[..., Any]:
    module, _, function = connector.reader.partition(":")
    try:
        getattr(importlib.import_module(connector.module), connector.name)
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The connector or its reader cannot be loaded: {error}.") from error
