"""Records finished work as it happens, so that an interrupted command can resume."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from filelock import FileLock

from ..errors import InputError
from .files import cache_root


class Journal:
    """An append-only file of finished work. `done` holds the entries of earlier runs, by key."""

    def __init__(self, done: dict[str, Any], file: TextIO, attachment: Path) -> None:
        self.done = done
        self.attachment = attachment
        """The path of a file for data too large for an entry. It is deleted with the journal."""
        self._file = file

    def record(self, key: str, value: Any) -> None:
        """Append an entry and flush it. `value` must be serializable as JSON."""
        # Each entry starts with a newline, so that a line left incomplete by a killed process does
        # not corrupt the next entry.
        self._file.write("\n" + json.dumps([key, value]))
        self._file.flush()


def _code_digest() -> str:
    """Return a hash of ehs-repro's source, so that another version's journal is not resumed."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@contextmanager
def resuming(
    command: str, inputs: object, restart: bool = False, rules: str | None = None
) -> Iterator[Journal]:
    """Yield a `Journal` of the work that an interrupted `command` finished for the same inputs.

    The caller adds entries as it finishes more work. The journal's file is deleted when the `with`
    block completes, and kept if the block raises, so that the next run can resume. With `restart`,
    earlier entries are discarded. Raise InputError if the same command is already running with the
    same inputs.

    By default, any change to ehs-repro's source starts a new journal. If `rules`, a version label,
    is given, only a change to that label does.
    """
    digest = hashlib.sha256(repr((inputs, rules or _code_digest())).encode()).hexdigest()[:20]
    path = cache_root() / "resume" / f"{command}-{digest}.jsonl"
    try:
        lock = FileLock(path.with_suffix(".lock")).acquire(timeout=0)
        path.touch()
    except TimeoutError as error:
        raise InputError(
            f"Another `ehs-repro {command}` with the same inputs is already running. Wait for it "
            "to finish, or stop it."
        ) from error
    except OSError as error:
        raise InputError(
            f"The cache folder {cache_root()} cannot be written: {error.strerror}. "
            "Set EHS_REPRO_CACHE to a writable folder."
        ) from error
    with lock, path.open("w+" if restart else "a+") as file:
        file.seek(0)
        done = {}
        for line in file:
            with suppress(ValueError):
                key, value = json.loads(line)
                done[key] = value
        attachment = path.with_suffix(".bin")
        if not done:
            attachment.unlink(missing_ok=True)
        yield Journal(done, file, attachment)
        attachment.unlink(missing_ok=True)
        path.unlink()
