"""The server's folder. A file is removed only if it has our request's name and our tokens."""

import fcntl
import os
import secrets
import stat
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from ..errors import InputError
from .reading import Saved, read

Value = TypeVar("Value")

_SUFFIX, _LOCK = ".safetensors", ".lock"
_SECONDS_FOR_A_LATE_FILE = 5
_MOST_REMEMBERED = 100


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


class Storage:
    def __init__(self, mounted: Path | None, timeout: float) -> None:
        if mounted and not mounted.is_dir():
            raise InputError(f"--states {mounted} is not a folder.")
        self._mounted, self._timeout = mounted, timeout
        self._folder = mounted
        self._has_locks = self._was_reached = False
        self._owed: dict[str, list[list[int]]] = {}
        """By name, the prompts of the requests that may still have a file."""
        self.left_behind: list[str] = []

    def new_name(self, prompts: list[list[int]]) -> str:
        self._owed[name := f"canary{secrets.token_hex(12)}"] = prompts
        return name

    @property
    def owed(self) -> list[str]:
        return [*self._owed]

    def _wait_until_whole(self, path: Path, saved: Saved) -> bool:
        """Whether there is a file to read."""
        lock, grace = Path(f"{path}{_LOCK}"), min(self._timeout, _SECONDS_FOR_A_LATE_FILE)
        sizes: list[int | None] = []
        if _size(lock) is not None:
            self._has_locks = self._was_reached = True
            if not (sizes := _size_once_unlocked(path, self._timeout)):
                saved.report("lock-held", f"its lock is still held after {self._timeout:g} s")
                return False
        _awaited(lambda: _token_ids(path) is not None, grace)
        if sizes and sizes != [_size(path)]:
            saved.report("unfinished-file", "its lock was granted before its file was whole")
        if self._has_locks and _size(lock) is None:
            saved.report("missing-lock", "its lock is gone, which vLLM's own client cannot read")
        return _size(path) is not None

    def collect(self, name: str, told: str, saved: Saved, in_full: bool = False) -> None:
        """Reads the file that a reply names, and removes it."""
        path = self._mounted / Path(told).name if self._mounted else Path(told)
        if self._wait_until_whole(path, saved):
            self._was_reached, self._folder = True, path.parent
            read(path, saved, in_full)
        elif not self._was_reached:
            raise InputError(
                f"The server saved {told}, but {path.parent} does not have it here; mount its "
                "folder, and give that with --states."
            )
        elif not saved.faults:
            message = "its reply names a file that was never written"
            saved.report("missing-file", message, detail="named-in-reply")
        self._remove(name, path)

    def _named(self, name: str) -> list[Path]:
        """Each file of that request's, or the one that its lock stands for."""
        if not (self._folder and self._folder.is_dir()):
            return []
        with os.scandir(self._folder) as entries:
            found = {each.path.removesuffix(_LOCK) for each in entries if name in each.name}
        return sorted(map(Path, found))

    def collect_untold(self, name: str, tokens: list[int], may_be_late: bool) -> list[Saved]:
        """The files of a request that no reply has named. Listing the folder is the only way."""
        grace = min(self._timeout, _SECONDS_FOR_A_LATE_FILE) if may_be_late else 0
        found = []
        for path in _awaited(lambda: self._named(name), grace):
            if str(path) not in self.left_behind:
                found.append(saved := Saved(tokens))
                if not path.name.endswith(_SUFFIX):
                    saved.report("stray-file", f"it left a file that ends in {path.suffix}")
                elif self._wait_until_whole(path, saved):
                    read(path, saved, in_full=False)
                self._remove(name, path)
        return found

    def _remove(self, name: str, path: Path) -> None:
        if name not in path.name:
            return
        ids, lock = _token_ids(path), Path(f"{path}{_LOCK}")
        is_own = ids is not None and any(
            ids[: len(prompt)] == prompt[: len(ids)] for prompt in self._owed[name]
        )
        for own in [*([path] if is_own else []), *([lock] if _size(lock) == 0 else [])]:
            with suppress(OSError):
                own.unlink()
        self.left_behind += [str(each) for each in (path, lock) if os.path.lexists(each)]
        del self.left_behind[_MOST_REMEMBERED:]

    def forget_the_server(self) -> None:
        """The next may have other settings."""
        self._has_locks = False

    def forget(self, name: str) -> None:
        del self._owed[name]

    def clean_up(self) -> None:
        """After requests that were cut short."""
        for name in self.owed:
            for path in self._named(name):
                _size_once_unlocked(path, min(self._timeout, _SECONDS_FOR_A_LATE_FILE))
                self._remove(name, path)
            self.forget(name)
