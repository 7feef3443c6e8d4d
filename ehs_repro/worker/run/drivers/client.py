"""Reads the hidden-state files that a KV connector saved, as vLLM's own client code would.

Each file is read as soon as its path is returned and its lock file is free, and again at the end. A
difference between the two reads shows that the file was exposed before it was complete.
"""

import fcntl
import hashlib
import importlib
import itertools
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
from ...judge.records import Files, Lock, ReadAttempt, Saved
from .expected_outputs import Call, ExpectedOutput

_SECONDS_FOR_LAST_WRITES = 10
_MAX_POLLED = 8


class Client:
    """Collects each request's saved hidden states, from files or through a custom reader."""

    def __init__(self, storage: Path, connector: Connector | None) -> None:
        self._storage = storage
        self._custom_reader = _import_reader(connector) if connector else None
        self._waiting: dict[ExpectedOutput, Path] = {}
        self._first_attempts: dict[ExpectedOutput, ReadAttempt] = {}
        self._mutex = threading.Lock()
        self._has_locks = True

    def expect_no_locks(self) -> None:
        """Read each file only once it is complete, as a job that turns the lock files off must."""
        self._has_locks = False

    def receive(self, call: Call, reply_params: list[dict[str, Any]]) -> None:
        """Record the paths in a call's reply, and try to read those files at once.

        `reply_params` holds every `kv_transfer_params` value in the reply.
        """
        paths = layout.paths_in(reply_params)
        named = {layout.sequence_name(path.name): path for path in paths}
        for expected in call.outputs:
            expected.transfer_params = reply_params[-1] if reply_params else {}
            expected.path = (
                named.get(expected.name) if call.outputs[1:] else next(iter(paths), None)
            )
            if expected.path and self._has_locks and not self._custom_reader:
                with self._mutex:
                    self._waiting[expected] = expected.path
        self._poll_outputs(call.outputs)

    def poll(self) -> None:
        """Try to read the saved files whose paths were returned but that have not been read yet.

        Only the `_MAX_POLLED` (8) that have waited longest are tried. A file is skipped while a
        writer holds its lock file.
        """
        with self._mutex:
            longest_waiting = [*itertools.islice(self._waiting, _MAX_POLLED)]
        self._poll_outputs(longest_waiting)

    def _poll_outputs(self, outputs: list[ExpectedOutput]) -> None:
        """Read each output's file for the first time, unless a writer still holds its lock file.

        The file's hash is kept, to compare with the final read.
        """
        with self._mutex:
            for expected in outputs:
                path = self._waiting.get(expected)
                if path and (seen := _try_read(path, self._has_locks)[0]).lock != "held":
                    self._first_attempts[expected] = seen
                    del self._waiting[expected]

    def collect(self, outputs: list[ExpectedOutput], engine_died: bool) -> Files:
        """Return each output's saved hidden states, and the names of files that match no output.

        This waits up to `_SECONDS_FOR_LAST_WRITES` (10 s) for files that are still being written.
        If the engine died, no more files are expected, so only those already delivered are read.
        """
        if self._custom_reader:
            found = {t: self._ask_reader(t) for t in outputs if t.finished and not engine_died}
        elif engine_died:
            found = {
                expected: self._read(expected, 0)
                for expected in outputs
                if expected in self._first_attempts
            }
        else:
            deadline = time.monotonic() + _SECONDS_FOR_LAST_WRITES
            found = {expected: self._read(expected, deadline) for expected in outputs}
        saved = {expected.name: each for expected, each in found.items() if each}
        owned = {
            file
            for each in saved.values()
            if each.path
            for file in (layout.files_of(Path(each.path)) if self._has_locks else [Path(each.path)])
        }
        everything = () if self._custom_reader or engine_died else self._storage.rglob("*")
        orphans = sorted(
            file.name for file in everything if file not in owned and not file.is_dir()
        )
        self._waiting.clear()
        self._first_attempts.clear()
        return Files(saved, orphans, layout.saves_output_rows())

    def _read(self, expected: ExpectedOutput, deadline: float) -> Saved | None:
        """Read an output's file, if any, waiting until `deadline` for its writer to finish."""
        # Also check a file whose path was never returned, because a tool that scans the folder
        # would still find it.
        path = expected.path or layout.left_behind(self._storage, expected.name)
        if path is None:
            return None
        saved = self._read_now(expected, path)
        while self._is_being_written(saved) and time.monotonic() < deadline:
            time.sleep(0.01)
            saved = self._read_now(expected, path)
        return saved

    def _is_being_written(self, saved: Saved) -> bool:
        if self._has_locks:
            return saved.last is not None and saved.last.lock == "held"
        return saved.tensors is None

    def _read_now(self, expected: ExpectedOutput, path: Path) -> Saved:
        last, data = _try_read(path, self._has_locks)
        attempts: dict[str, Any] = {
            "first": self._first_attempts.get(expected),
            "last": last,
            "was_path_reported": bool(expected.path),
        }
        try:
            return Saved(str(path), None if data is None else load(data), **attempts)
        except Exception as error:
            return Saved(str(path), unreadable=f"{type(error).__name__}: {error}", **attempts)

    def _ask_reader(self, expected: ExpectedOutput) -> Saved | None:
        """Read an output through the custom connector's reader function."""
        assert self._custom_reader
        path = expected.transfer_params.get("hidden_states_path")
        try:
            given = self._custom_reader(expected.name, expected.transfer_params, self._storage)
            if given is None:
                return None
            tensors = {
                key: torch.as_tensor(given[key]).cpu() for key in layout.KEYS if key in given
            }
            return Saved(path, tensors, is_external=True)
        except FileNotFoundError:
            return None
        except Exception as error:
            return Saved(path, unreadable=f"{type(error).__name__}: {error}")


def _try_read(path: Path, has_lock: bool) -> tuple[ReadAttempt, bytes | None]:
    """Try once to read a file, unless a writer holds its lock file.

    Return a ReadAttempt with the lock file's state and the content's hash, and the bytes if any
    were read.
    """
    lock: Lock = "none"
    if has_lock and (lock_path := layout.lock_of(path)):
        try:
            with lock_path.open("rb") as lock_file:  # Closing the file releases the lock.
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            lock = "granted"
        except FileNotFoundError:
            lock = "missing"
        except BlockingIOError:
            return ReadAttempt("held", None), None
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return ReadAttempt(lock, None), None
    return ReadAttempt(lock, hashlib.sha1(data).hexdigest()), data


def _import_reader(connector: Connector) -> Callable[..., Any]:
    """Check that the custom connector can be imported, and return its reader function."""
    module, _, function = connector.reader.partition(":")
    try:
        getattr(importlib.import_module(connector.module), connector.name)
        return getattr(importlib.import_module(module), function)
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"The connector or its reader cannot be loaded: {str(error).rstrip('.')}. Check the "
            "names given to --connector and --reader, and that the package is installed for the "
            "vLLM under test."
        ) from error
