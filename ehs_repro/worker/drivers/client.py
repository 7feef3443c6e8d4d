"""Reads back what a connector saved."""

import fcntl
import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from ...cases import Request
from ...errors import InputError
from ...protocol import Connector
from ..judge.records import Files, Saved


@dataclass(eq=False)
class Ticket:
    """One request, as its client knows it."""

    index: int
    name: str
    request: Request
    prompt: list[int]
    generated: int = 0
    finished: bool = False
    aborted: bool = False
    transfer_params: dict[str, Any] = field(default_factory=dict)


class Client:
    def __init__(self, storage: Path, connector: Connector | None) -> None:
        self._storage = storage
        self._outside = _import_reader(connector) if connector else None

    def collect(self, tickets: list[Ticket]) -> Files:
        found = {ticket.index: self._read(ticket) for ticket in tickets}
        return Files({index: saved for index, saved in found.items() if saved})

    def _read(self, ticket: Ticket) -> Saved | None:
        path = ticket.transfer_params.get("hidden_states_path")
        try:
            if self._outside:
                if not ticket.finished:
                    return None
                tensors = self._outside(ticket.name, ticket.transfer_params, self._storage)
            else:
                path = path or self._left_behind(ticket)
                tensors = _load_when_written(Path(path)) if path else None
            if tensors is None:
                return None
            keys = ("hidden_states", "token_ids")
            return Saved(path, {key: torch.as_tensor(tensors[key]).cpu() for key in keys})
        except FileNotFoundError:
            return None
        except Exception as error:
            return Saved(path, unreadable=f"{type(error).__name__}: {error}")

    def _left_behind(self, ticket: Ticket) -> str | None:
        """An aborted request is told of no file, but whoever reads the folder will find it."""
        if ticket.aborted:
            for file in self._storage.glob(f"{ticket.name}-*.safetensors*"):
                return str(file).removesuffix(".lock")
        return None


def _load_when_written(path: Path) -> dict[str, torch.Tensor]:
    lock = path.with_name(path.name + ".lock")
    if lock.exists():
        with lock.open() as held:
            fcntl.flock(held, fcntl.LOCK_SH)
    return load(path.read_bytes())


def _import_reader(connector: Connector) -> Callable[..., Any]:
    module, _, function = connector.reader.partition(":")
    try:
        getattr(importlib.import_module(connector.module), connector.name)
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(f"The connector or its reader cannot be loaded: {error}.") from error
