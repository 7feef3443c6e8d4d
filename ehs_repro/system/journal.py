"""Finished work, written down as it happens so that an interrupted command can resume."""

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
    def __init__(self, done: dict[str, Any], file: TextIO, attachment: Path) -> None:
        self.done = done
        self.attachment = attachment
        """For what is too large for an entry. It goes when the journal does."""
        self._file = file

    def record(self, key: str, value: Any) -> None:
        # The line break comes first, so that a line torn by a kill spoils no later one.
        self._file.write("\n" + json.dumps([key, value]))
        self._file.flush()


def _code_digest() -> str:
    """What another version of the harness concluded is not this one's to report."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


@contextmanager
def resuming(
    command: str, inputs: object, restart: bool = False, rules: str | None = None
) -> Iterator[Journal]:
    """The journal of `command` with these inputs. It is deleted when the block completes.

    `rules` names what its entries were judged by, where that outlasts a version of the harness.
    """
    digest = hashlib.sha256(repr((inputs, rules or _code_digest())).encode()).hexdigest()[:20]
    path = cache_root() / "resume" / f"{command}-{digest}.jsonl"
    try:
        lock = FileLock(path.with_suffix(".lock")).acquire(timeout=0)
        path.touch()
    except TimeoutError as error:
        raise InputError(f"The same {command} is already running.") from error
    except OSError as error:
        raise InputError(
            f"The cache folder {cache_root()} cannot be written: {error.strerror}. "
            "Point EHS_REPRO_CACHE at one that can."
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
