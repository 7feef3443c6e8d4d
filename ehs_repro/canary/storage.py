"""Reads the files of `canary`'s requests from the server's folder, and removes them.

The folder also holds the user's data. A file is therefore removed only if it holds the request's
tokens, and its name contains the random request id. If the server ignores request ids, the file
must instead have been written after the request was sent.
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
from .reading import SavedFile, read

Value = TypeVar("Value")

_SUFFIX, _LOCK = ".safetensors", ".lock"
_SECONDS_FOR_A_LATE_FILE = 5
_SECONDS_FOR_THE_FIRST_FILE = 20
_SECONDS_OF_CLOCK_SKEW = 60
_SECONDS_OF_A_CLOCK_TICK = 0.02  # File times come from a coarse clock.


def paths_in(transfer_params: Any) -> list[str]:
    """Return every distinct .safetensors path in a reply's `kv_transfer_params`.

    The search is recursive, so that it works however a server lists several files.
    """
    if isinstance(transfer_params, (dict, list)):
        parts = transfer_params.values() if isinstance(transfer_params, dict) else transfer_params
        return [*dict.fromkeys(path for part in parts for path in paths_in(part))]
    return (
        [transfer_params]
        if isinstance(transfer_params, str)
        and transfer_params.endswith(_SUFFIX)
        and "\0" not in transfer_params
        else []
    )


def _size(path: Path) -> int | None:
    """Return the size of a regular file, or None for anything else.

    Symbolic links and pipes are not read: a link can point anywhere, and a pipe can block forever.
    """
    try:
        status = path.lstat()
    except OSError:
        return None
    return status.st_size if stat.S_ISREG(status.st_mode) else None


def _token_ids(path: Path) -> list[int] | None:
    """Return a file's token ids, or None if the file is missing, incomplete or unreadable."""
    if _size(path):
        with suppress(OSError, SafetensorError, TypeError), safe_open(path, "numpy") as file:
            return file.get_tensor("token_ids").ravel().tolist()
    return None


def _wait_for(poll: Callable[[], Value], seconds: float) -> Value:
    """Call `poll` until its value is truthy or `seconds` have passed, and return the last value."""
    deadline = time.monotonic() + seconds
    while not (answer := poll()) and time.monotonic() < deadline:
        time.sleep(0.02)
    return answer


def _size_once_unlocked(path: Path, seconds: float) -> list[int | None]:
    """Wait until the writer releases `<path>.lock`, and return [the file's size at that moment].

    The list is empty if the wait takes more than `seconds`. The wait is a blocking `flock` and not
    polling, so that it sees the file as early as a real client would.
    """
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
class _PendingRequest:
    """A sent request whose file may not have been removed yet."""

    prompt: list[int]
    sent_at: float
    is_unanswered: bool = False

    def is_held_by(self, path: Path, may_be_partial: bool) -> bool:
        """Return True if the file's token ids start with this request's prompt.

        With `may_be_partial`, a file that holds only the beginning of the prompt also matches.
        """
        ids = _token_ids(path)
        if ids is None or (len(ids) < len(self.prompt) and not may_be_partial):
            return False
        is_identifying = may_be_partial or bool(self.prompt)
        return is_identifying and ids[: len(self.prompt)] == self.prompt[: len(ids)]


class Storage:
    """The server's `shared_storage_path`, as seen from this machine."""

    def __init__(self, mounted: Path | None, timeout: float) -> None:
        if mounted and not mounted.is_dir():
            raise InputError(f"--states {mounted} is not a folder.")
        self._mounted, self._timeout = mounted, timeout
        self._folder = mounted
        self._has_locks = self._was_reached = self._ignores_names = self._has_timed_out = False
        self._longest_wait = 0.0
        self._pending: dict[str, _PendingRequest] = {}
        self.left_behind: dict[str, None] = {}
        """An ordered set of test files that were not removed, and globs for any still to be
        written.
        """

    def new_name(self, prompt: list[int]) -> str:
        """Register a request that is about to be sent, and return a random request id for it."""
        self._pending[name := f"canary{secrets.token_hex(12)}"] = _PendingRequest(
            prompt, time.time()
        )
        return name

    def note_unanswered(self, name: str) -> None:
        """Record that a request timed out, so its file may still be written later."""
        self._pending[name].is_unanswered = True

    @property
    def _short_wait(self) -> float:
        """How many seconds to wait for a file that the server may never write.

        That is 5 s, or twice the longest wait for a file so far if that is more, but at most
        --timeout.
        """
        return min(self._timeout, max(_SECONDS_FOR_A_LATE_FILE, 2 * self._longest_wait))

    @property
    def _full_wait(self) -> float:
        """The seconds to wait for an expected file. After one timeout, later waits are short."""
        return self._short_wait if self._has_timed_out else self._timeout

    def _wait_until_complete(self, path: Path, saved: SavedFile) -> bool:
        """Wait for the server to finish writing a file, and return whether the file exists.

        A fault is added to `saved` if the file's `.lock` is missing although earlier files had one,
        is released before the file is complete, or is not released in time. In the last case,
        return False.
        """
        lock, started = Path(f"{path}{_LOCK}"), time.monotonic()

        def is_complete() -> bool:
            return _token_ids(path) is not None

        # Until a first file appears, a wrong --states is likelier than a slow write, so wait less.
        max_wait = self._full_wait if self._was_reached else _SECONDS_FOR_THE_FIRST_FILE
        if _wait_for(
            lambda: _size(lock) is not None or is_complete(), min(max_wait, self._timeout)
        ):
            self._longest_wait = max(self._longest_wait, time.monotonic() - started)
        else:
            self._has_timed_out = True
        if _size(lock) is not None:
            self._has_locks = self._was_reached = True
            if not (sizes := _size_once_unlocked(path, seconds := self._full_wait)):
                self._has_timed_out = True
                saved.report(
                    "lock-held", f"the server still holds the file's lock after {seconds:g} s"
                )
                return False
            _wait_for(is_complete, self._short_wait)
            if sizes != [_size(path)]:
                saved.report(
                    "unfinished-file", "the file's lock was released before the file was complete"
                )
        if self._has_locks and _size(lock) is None:
            saved.report(
                "missing-lock",
                "the .lock file is missing, so vLLM's own client cannot read the saved file",
            )
        return _size(path) is not None

    def collect(self, name: str, server_path: str, saved: SavedFile, in_full: bool = False) -> None:
        """Read the file that the reply to request `name` gave as `server_path`, and then remove it.

        The contents and any faults are stored in `saved`. Unless `in_full` is set, the hidden
        states are kept only as a low-dimensional projection.
        """
        path = self._mounted / Path(server_path).name if self._mounted else Path(server_path)
        self._ignores_names |= name not in path.name
        if self._wait_until_complete(path, saved):
            self._was_reached, self._folder = True, path.parent
            read(path, saved, in_full)
        elif not self._was_reached:
            self.left_behind[server_path] = None
            raise InputError(
                f"The server saved {server_path}, but the file is not in {path.parent} on this "
                "machine. Mount the server's folder, and pass the mount point with --states."
            )
        elif not saved.faults:
            message = "the reply names a file that was never written"
            saved.report("missing-file", message, detail="named-in-reply")
        self._remove(name, path)

    def _files_of(self, names: list[str]) -> list[tuple[str, Path]]:
        """Return (request id, path) for each file of the requests whose ids are in `names`.

        The folder is listed once. A `.lock` file is returned as the path of the file that it
        guards.
        """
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

    def collect_unreported(
        self, name: str, tokens: list[int], may_be_late: bool
    ) -> list[SavedFile]:
        """Read, remove and return the files of request `name` whose paths its reply did not give.

        `tokens` is what the files should hold. With `may_be_late`, wait a few seconds for a file to
        appear.
        """
        found = []
        wait = self._short_wait if may_be_late else 0
        for _, path in _wait_for(lambda: self._files_of([name]), wait):
            if str(path) not in self.left_behind:
                found.append(saved := SavedFile(tokens))
                if not path.name.endswith(_SUFFIX):
                    saved.report("stray-file", f"the server left an extra {path.suffix} file")
                elif self._wait_until_complete(path, saved):
                    read(path, saved, in_full=False)
                self._remove(name, path)
        return found

    def _remove(self, name: str, path: Path) -> None:
        """Remove a file and its `.lock` if they provably belong to the request with the id `name`.

        The file must hold the request's tokens, and either have the id in its name or be newer than
        the request. A file that seems to be the request's but is not removed is added to
        `left_behind`, for the user to remove.
        """
        request, lock, has_name = self._pending[name], Path(f"{path}{_LOCK}"), name in path.name
        has_tokens = request.is_held_by(path, may_be_partial=has_name)
        if not (has_name or has_tokens):
            return
        if has_name or _modified_at(path) >= request.sent_at - _SECONDS_OF_A_CLOCK_TICK:
            for own in [*([path] if has_tokens else []), *([lock] if _size(lock) == 0 else [])]:
                with suppress(OSError):
                    own.unlink()
        self.left_behind |= {str(each): None for each in (path, lock) if os.path.lexists(each)}

    def reset_server_state(self) -> None:
        """Forget whether the server writes `.lock` files and whether a wait for a file timed out.

        A restart of the server may change both.
        """
        self._has_locks = self._has_timed_out = False

    def forget(self, name: str) -> None:
        """Stop tracking the request with the id `name`, so that cleanup ignores its files."""
        del self._pending[name]

    def clean_up(self, is_final: bool) -> None:
        """Remove test files that were written late, and stop tracking old requests.

        A request is old once twice --timeout has passed. With `is_final`, all requests count as
        old. If an old request timed out and has no file yet, add a glob for its file to
        `left_behind`, the list of files that the user is asked to remove.
        """
        files = self._files_of([*self._pending])
        for name, path in files:
            _size_once_unlocked(path, self._short_wait)
            self._remove(name, path)
        arrived = {name for name, _ in files}
        for name, request in [*self._pending.items()]:
            is_given_up = is_final or time.time() - request.sent_at > 2 * self._timeout
            if request.is_unanswered and is_given_up and name not in arrived:
                self.left_behind[str(Path(self._folder or "", f"*{name}*"))] = None
            if is_given_up or name in arrived:
                self.forget(name)
