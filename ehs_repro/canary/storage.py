"""Reads the canary's files from the server's folder, and removes them.

A file is removed only if it holds the request's tokens, and either has the request's random name
or, where the server ignores that name, was written after the request was sent.
"""

import fcntl
import itertools
import os
import secrets
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from ..errors import InputError
from .reading import Saved, read

Value = TypeVar("Value")

_SUFFIX, _LOCK = ".safetensors", ".lock"
_SECONDS_FOR_A_LATE_FILE = 5
_SECONDS_FOR_THE_FIRST_FILE = 20
_SECONDS_OF_CLOCK_SKEW = 60
_SECONDS_OF_A_CLOCK_TICK = 0.02  # File times come from a coarse clock.


def paths_in(told: Any) -> list[str]:
    """Wherever in a reply they are, so that any way of naming several files will do."""
    if isinstance(told, (dict, list)):
        parts = told.values() if isinstance(told, dict) else told
        return [*dict.fromkeys(path for part in parts for path in paths_in(part))]
    return [told] if isinstance(told, str) and told.endswith(_SUFFIX) and "\0" not in told else []


def _size(path: Path) -> int | None:
    """None for all but a plain file: a link may lead anywhere, and a pipe never ends."""
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _token_ids(path: Path) -> list[int] | None:
    if _size(path):
        with suppress(OSError, SafetensorError, TypeError), safe_open(path, "numpy") as file:
            return file.get_tensor("token_ids").ravel().tolist()
    return None


def _awaited(ask: Callable[[], Value], seconds: float) -> Value:
    deadline = time.monotonic() + seconds
    while not (answer := ask()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return answer


def _size_once_unlocked(path: Path, seconds: float) -> list[int | None]:
    """Empty if the lock is not granted. It blocks as a client does, to be as early as one."""
    sizes: list[int | None] = []

    def wait() -> None:
        with suppress(OSError), Path(f"{path}{_LOCK}").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
        sizes.append(_size(path))

    (waiting := threading.Thread(target=wait, daemon=True)).start()
    waiting.join(seconds)
    return sizes


def _modified_at(path: Path) -> float:
    try:
        return path.lstat().st_mtime
    except OSError:
        return 0


@dataclass
class _Request:
    """A request that may still have a file."""

    prompt: list[int]
    sent_at: float
    is_unanswered: bool = False

    def is_held_by(self, path: Path, may_be_partial: bool) -> bool:
        ids = _token_ids(path)
        if ids is None or (len(ids) < len(self.prompt) and not may_be_partial):
            return False
        is_identifying = may_be_partial or bool(self.prompt)
        return is_identifying and ids[: len(self.prompt)] == self.prompt[: len(ids)]


class Storage:
    def __init__(self, mounted: Path | None, timeout: float) -> None:
        if mounted and not mounted.is_dir():
            raise InputError(f"--states {mounted} is not a folder.")
        self._mounted, self._timeout = mounted, timeout
        self._folder = mounted
        self._has_locks = self._was_reached = self._ignores_names = self._has_timed_out = False
        self._longest_wait = 0.0
        self._pending: dict[str, _Request] = {}
        self.left_behind: dict[str, None] = {}
        """The canary's files that were not removed, or a pattern for one still to come."""

    def new_name(self, prompt: list[int]) -> str:
        self._pending[name := f"canary{secrets.token_hex(12)}"] = _Request(prompt, time.time())
        return name

    def note_unanswered(self, name: str) -> None:
        self._pending[name].is_unanswered = True

    @property
    def _short_wait(self) -> float:
        """The seconds to wait for a file that may never come."""
        return min(self._timeout, max(_SECONDS_FOR_A_LATE_FILE, 2 * self._longest_wait))

    @property
    def _full_wait(self) -> float:
        """The seconds to wait for a file that is due. One failure is enough to wait out."""
        return self._short_wait if self._has_timed_out else self._timeout

    def _wait_until_whole(self, path: Path, saved: Saved) -> bool:
        """Return whether there is a file to read."""
        lock, started = Path(f"{path}{_LOCK}"), time.monotonic()

        def is_whole() -> bool:
            return _token_ids(path) is not None

        # With no sign yet that this is the server's folder, a wrong --states is the likelier cause.
        most = self._full_wait if self._was_reached else _SECONDS_FOR_THE_FIRST_FILE
        if _awaited(lambda: _size(lock) is not None or is_whole(), min(most, self._timeout)):
            self._longest_wait = max(self._longest_wait, time.monotonic() - started)
        else:
            self._has_timed_out = True
        if _size(lock) is not None:
            self._has_locks = self._was_reached = True
            if not (sizes := _size_once_unlocked(path, seconds := self._full_wait)):
                self._has_timed_out = True
                saved.report("lock-held", f"its lock is still held after {seconds:g} s")
                return False
            _awaited(is_whole, self._short_wait)
            if sizes != [_size(path)]:
                saved.report("unfinished-file", "its lock was granted before its file was whole")
        if self._has_locks and _size(lock) is None:
            saved.report("missing-lock", "its lock is gone, which vLLM's own client cannot read")
        return _size(path) is not None

    def collect(self, name: str, told: str, saved: Saved, in_full: bool = False) -> None:
        """Read the file that a reply names, and remove it."""
        path = self._mounted / Path(told).name if self._mounted else Path(told)
        self._ignores_names |= name not in path.name
        if self._wait_until_whole(path, saved):
            self._was_reached, self._folder = True, path.parent
            read(path, saved, in_full)
        elif not self._was_reached:
            self.left_behind[told] = None
            raise InputError(
                f"The server saved {told}, but {path.parent} does not have it here; mount its "
                "folder, and give that with --states."
            )
        elif not saved.faults:
            message = "its reply names a file that was never written"
            saved.report("missing-file", message, detail="named-in-reply")
        self._remove(name, path)

    def _files_of(self, names: list[str]) -> list[tuple[str, Path]]:
        """List the folder once, and return each file, or a lock's file, with its request's name."""
        if not (names and self._folder and self._folder.is_dir()):
            return []
        with os.scandir(self._folder) as entries:
            paths = {each.path.removesuffix(_LOCK) for each in entries}
        found = {
            (name, path) for path in paths if "canary" in path for name in names if name in path
        }
        if self._ignores_names:
            since = min(self._pending[name].sent_at for name in names) - _SECONDS_OF_CLOCK_SKEW
            recent = [p for p in paths - self.left_behind.keys() if _modified_at(Path(p)) >= since]
            for name, path in itertools.product(names, recent):
                if self._pending[name].is_held_by(Path(path), may_be_partial=False):
                    found.add((name, path))
        return [(name, Path(path)) for name, path in sorted(found)]

    def collect_untold(self, name: str, tokens: list[int], may_be_late: bool) -> list[Saved]:
        """Read and remove the files of a request that no reply has named."""
        found = []
        wait = self._short_wait if may_be_late else 0
        for _, path in _awaited(lambda: self._files_of([name]), wait):
            if str(path) not in self.left_behind:
                found.append(saved := Saved(tokens))
                if not path.name.endswith(_SUFFIX):
                    saved.report("stray-file", f"it left a file that ends in {path.suffix}")
                elif self._wait_until_whole(path, saved):
                    read(path, saved, in_full=False)
                self._remove(name, path)
        return found

    def _remove(self, name: str, path: Path) -> None:
        request, lock, has_name = self._pending[name], Path(f"{path}{_LOCK}"), name in path.name
        has_tokens = request.is_held_by(path, may_be_partial=has_name)
        if not (has_name or has_tokens):
            return
        if has_name or _modified_at(path) >= request.sent_at - _SECONDS_OF_A_CLOCK_TICK:
            for own in [*([path] if has_tokens else []), *([lock] if _size(lock) == 0 else [])]:
                with suppress(OSError):
                    own.unlink()
        self.left_behind |= {str(each): None for each in (path, lock) if os.path.lexists(each)}

    def forget_the_server(self) -> None:
        """The next may have other settings."""
        self._has_locks = self._has_timed_out = False

    def forget(self, name: str) -> None:
        del self._pending[name]

    def clean_up(self, is_final: bool) -> None:
        """Remove the files that came late. Give up on old requests, and at the end on all."""
        files = self._files_of([*self._pending])
        for name, path in files:
            _size_once_unlocked(path, self._short_wait)
            self._remove(name, path)
        have_come = {name for name, _ in files}
        for name, request in [*self._pending.items()]:
            is_given_up = is_final or time.time() - request.sent_at > 2 * self._timeout
            if request.is_unanswered and is_given_up and name not in have_come:
                self.left_behind[str(Path(self._folder or "", f"*{name}*"))] = None
            if is_given_up or name in have_come:
                self.forget(name)
