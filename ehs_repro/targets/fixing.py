"""Changes the files of a vLLM that a user has installed, and changes them back.

The originals and a journal are written before any file is replaced, so whatever ends this, a
revert can undo it. No file is written through, as uv links it to its cache and other environments.
"""

import contextlib
import fcntl
import filecmp
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from ..cases.fixes import Fix, changes
from ..errors import InputError
from ..system.files import cache_root

_KEPT = ".ehs-repro-originals"

Changes = dict[str, tuple[str, str]]
"""For each file, its text before and after."""


class _Journal(BaseModel):
    version: Literal[1] = 1
    files: dict[str, list[str]] = {}
    """For each, the digests of what it has held: first its original, and then what fixes made."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _bytecode_of(source: Path) -> list[Path]:
    return sorted((source.parent / "__pycache__").glob(f"{source.stem}.*.pyc"))


def _is_unchanged(path: Path, original: Path) -> bool:
    """Links are compared by their text, since a relative one leads nowhere from the saved copy."""
    if original.is_symlink() or path.is_symlink():
        are_links = original.is_symlink() and path.is_symlink()
        return are_links and original.readlink() == path.readlink()
    return path.exists() and filecmp.cmp(original, path, shallow=False)


def _require_own_folders(package: Path, files: Iterable[str]) -> None:
    """Refuse a file that is reached through a link to a folder, which something else may share."""
    caches = [Path(file).with_name("__pycache__") for file in files]
    for folder in (package / each for cache in caches for each in (*cache.parents, cache)):
        leads_out = folder == package or not folder.resolve().is_relative_to(package.resolve())
        if folder.is_symlink() and leads_out:
            raise InputError(
                f"{folder} is a link to {folder.resolve()}, so a fix would change that folder too. "
                "Replace the link with a copy, or name the environment that owns it with --python."
            )


class _Package:
    def __init__(self, folder: Path) -> None:
        self.folder, self.kept = folder, folder / _KEPT
        self._journal_path = self.kept / "journal.json"
        self.journal = _Journal()
        try:
            with contextlib.suppress(FileNotFoundError):
                self.journal = _Journal.model_validate_json(self._journal_path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{self._journal_path} is damaged. Install vLLM again.") from error

    def require_known_files(self) -> None:
        for file, digests in self.journal.files.items():
            path = self.folder / file
            if not path.exists() or _digest(path.read_bytes()) not in digests:
                raise InputError(
                    f"{path} has changed since it was fixed, so nothing was done. If vLLM has been "
                    f"installed again, remove {self.kept}, which has the earlier originals."
                )

    def keep(self, changed: Changes) -> None:
        for file, (before, after) in changed.items():
            if file not in self.journal.files:
                for path in (self.folder / file, *_bytecode_of(self.folder / file)):
                    copy = self.kept / path.relative_to(self.folder)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    self._copy(path, copy)
            digests = self.journal.files.setdefault(file, [_digest(before.encode())])
            digests.append(_digest(after.encode()))
        self._put(self._journal_path, self.journal.model_dump_json())

    def write(self, file: str, text: str) -> None:
        for stale in _bytecode_of(path := self.folder / file):  # Some is never checked.
            stale.unlink()
        self._put(path, text)

    def undo(self, changed: Changes) -> None:
        """Take out one application of fixes, and leave those that were applied before it."""
        for file, (before, _) in changed.items():
            if self.journal.files[file][0] == _digest(before.encode()):
                self._restore_file(file)
                del self.journal.files[file]
            elif (self.folder / file).read_bytes() != before.encode():
                self.write(file, before)
        if self.journal.files:
            self._put(self._journal_path, self.journal.model_dump_json())
        else:
            self.restore()

    def _restore_file(self, file: str) -> None:
        """A file that could not be replaced cannot be put back either, and need not be."""
        originals = [self.kept / file, *_bytecode_of(self.kept / file)]
        for stale in _bytecode_of(self.folder / file):
            if self.kept / stale.relative_to(self.folder) not in originals:
                stale.unlink()
        for original in originals:
            if not _is_unchanged(path := self.folder / original.relative_to(self.kept), original):
                self._copy(original, path)

    def restore(self) -> None:
        for file in self.journal.files:
            self._restore_file(file)
        self._journal_path.unlink(missing_ok=True)
        shutil.rmtree(self.kept, ignore_errors=True)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        (draft := self.kept / "draft").unlink(missing_ok=True)
        yield draft
        draft.replace(path)

    def _copy(self, source: Path, path: Path) -> None:
        with self._replacing(path) as draft:
            shutil.copy2(source, draft, follow_symlinks=False)

    def _put(self, path: Path, text: str) -> None:
        with self._replacing(path) as draft:
            draft.write_bytes(text.encode())
            if path.exists():
                shutil.copymode(path, draft)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[_Package]:
    if folder.resolve().is_relative_to(cache_root().resolve()):
        raise InputError(
            f"{folder} is one of the harness's own releases, which have to stay as they were "
            "published. Name your server's environment with --python."
        )
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        package = _Package(folder)
        package.require_known_files()
        yield package
    except OSError as error:
        raise InputError(
            f"{error.filename or folder} cannot be changed: {error.strerror}."
        ) from error
    finally:
        os.close(descriptor)


def apply(fixes: Iterable[Fix], folder: Path) -> Changes:
    """Change all the files that the fixes need, or none, and return the changes."""
    with _opened(folder) as package:
        if not (changed := changes(fixes, folder)):
            return {}
        _require_own_folders(folder, changed)
        package.keep(changed)
        try:
            for file, (_, after) in changed.items():
                package.write(file, after)
        except BaseException:
            package.undo(changed)
            raise
        return changed


def roll_back(changed: Changes, folder: Path) -> None:
    """Take out the changes that `apply` returned."""
    with _opened(folder) as package:
        package.undo(changed)


def revert(folder: Path) -> list[str]:
    """The files that it has restored."""
    with _opened(folder) as package:
        package.restore()
        return [*package.journal.files]
