"""Reads back what a connector saved for one request."""

import fcntl
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load

from ...errors import InputError
from ...protocol import Connector
from ..judge.records import RequestRecord


class UnreadableError(Exception):
    pass


@dataclass(frozen=True)
class Saved:
    hidden_states: torch.Tensor
    token_ids: list[int]
    path: str | None


class Reader:
    def __init__(self, storage: Path, connector: Connector | None) -> None:
        self._storage = storage
        self._outside = _import_reader(connector) if connector else None

    def read(self, played: RequestRecord) -> Saved | None:
        path = (played.transfer_params or {}).get("hidden_states_path")
        try:
            if self._outside:
                if not played.finished:
                    return None
                tensors = self._outside(played.name, played.transfer_params or {}, self._storage)
            else:
                path = path or self._left_behind(played)
                tensors = _load_when_written(Path(path)) if path else None
            if tensors is None:
                return None
            token_ids = torch.as_tensor(tensors["token_ids"]).flatten().tolist()
            return Saved(torch.as_tensor(tensors["hidden_states"]).cpu(), token_ids, path)
        except FileNotFoundError:
            return None
        except Exception as error:
            raise UnreadableError(f"{type(error).__name__}: {error}") from error

    def _left_behind(self, played: RequestRecord) -> str | None:
        """An aborted request is told of no file, but whoever reads the folder will find it."""
        if played.aborted:
            for file in self._storage.glob(f"{played.name}-*.safetensors*"):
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
