"""Applies bug fixes to the source files of a user's vLLM installation, and reverts them.

Copies of the original files and a list of the changes (the journal) are saved before any file is
replaced, so `--revert` works even if the process is killed partway. Files are replaced by renaming
and never written in place, because uv hard-links them to its cache and to other environments.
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

_ORIGINALS = ".ehs-repro-originals"

Changes = dict[str, tuple[str, str]]
"""The text before and after the fixes, for each file path relative to the `vllm` package."""


class _Journal(BaseModel):
    """The on-disk list of the vLLM source files that ehs-repro has edited to apply fixes."""

    version: Literal[1] = 1
    files: dict[str, list[str]] = {}
    """For each file, the SHA-256 of its original contents and then of each fixed version."""


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _bytecode_of(source: Path) -> list[Path]:
    return sorted((source.parent / "__pycache__").glob(f"{source.stem}.*.pyc"))


def _is_unchanged(path: Path, original: Path) -> bool:
    """Return whether a file still equals its saved original.

    Symbolic links are compared by the path that they contain, because the saved copy of a relative
    link does not resolve.
    """
    if original.is_symlink() or path.is_symlink():
        are_links = original.is_symlink() and path.is_symlink()
        return are_links and original.readlink() == path.readlink()
    return path.exists() and filecmp.cmp(original, path, shallow=False)


def _require_own_folders(package: Path, files: Iterable[str]) -> None:
    """Raise InputError if a file is in a symlinked folder that leads outside the package.

    Another environment may share such a folder, and would be changed too. The package folder itself
    must not be a link either.
    """
    caches = [Path(file).with_name("__pycache__") for file in files]
    for folder in (package / each for cache in caches for each in (*cache.parents, cache)):
        leads_out = folder == package or not folder.resolve().is_relative_to(package.resolve())
        if folder.is_symlink() and leads_out:
            raise InputError(
                f"{folder} is a link to {folder.resolve()}, so a fix would change that folder too. "
                "Replace the link with a copy, or name the environment that owns it with --python."
            )


class _Package:
    """An installed `vllm` package, with the list of its fixed files and their saved originals."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.originals = folder, folder / _ORIGINALS
        self._journal_path = self.originals / "journal.json"
        self.journal = _Journal()
        try:
            with contextlib.suppress(FileNotFoundError):
                self.journal = _Journal.model_validate_json(self._journal_path.read_bytes())
        except ValidationError as error:
            raise InputError(
                f"{self._journal_path}, the list of files that ehs-repro has fixed, is damaged. "
                f"Reinstall vLLM, and remove {self.originals}."
            ) from error

    def require_known_files(self) -> None:
        """Raise InputError if a fixed file has since been deleted, or changed by something else."""
        for file, digests in self.journal.files.items():
            path = self.folder / file
            if not path.exists() or _digest(path.read_bytes()) not in digests:
                raise InputError(
                    f"{path} has changed since ehs-repro fixed it, or has been deleted, so nothing "
                    f"was done. If you have reinstalled vLLM, remove {self.originals}, which holds "
                    "files saved from the previous installation."
                )

    def save_originals(self, changed: Changes) -> None:
        """Copy the files that are about to change, and save their old and new hashes on disk.

        A file that an earlier fix changed keeps its first copy.
        """
        for file, (before, after) in changed.items():
            if file not in self.journal.files:
                for path in (self.folder / file, *_bytecode_of(self.folder / file)):
                    copy = self.originals / path.relative_to(self.folder)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    self._copy(path, copy)
            digests = self.journal.files.setdefault(file, [_digest(before.encode())])
            digests.append(_digest(after.encode()))
        self._put(self._journal_path, self.journal.model_dump_json())

    def write(self, file: str, text: str) -> None:
        """Replace a source file, and delete its cached bytecode."""
        # Python loads some kinds of .pyc file without checking them against the source.
        for stale in _bytecode_of(path := self.folder / file):
            stale.unlink()
        self._put(path, text)

    def undo(self, changed: Changes) -> None:
        """Put back the files that one call of `apply` changed, and keep the earlier fixes.

        `changed` is that call's result: each file's text before and after.
        """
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
        """Restore one source file and its bytecode from the saved originals.

        A file that still equals its original is not rewritten. That matters when undoing a fix that
        failed because the file could not be replaced: rewriting the file would fail in the same
        way.
        """
        originals = [self.originals / file, *_bytecode_of(self.originals / file)]
        for stale in _bytecode_of(self.folder / file):
            if self.originals / stale.relative_to(self.folder) not in originals:
                stale.unlink()
        for original in originals:
            if not _is_unchanged(
                path := self.folder / original.relative_to(self.originals), original
            ):
                self._copy(original, path)

    def restore(self) -> None:
        """Restore every original file, then delete the saved copies and the list of changes."""
        for file in self.journal.files:
            self._restore_file(file)
        self._journal_path.unlink(missing_ok=True)
        shutil.rmtree(self.originals, ignore_errors=True)

    @contextlib.contextmanager
    def _replacing(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path to write to, and then rename it over `path`."""
        (temporary := self.originals / "draft").unlink(missing_ok=True)
        yield temporary
        temporary.replace(path)

    def _copy(self, source: Path, path: Path) -> None:
        with self._replacing(path) as temporary:
            shutil.copy2(source, temporary, follow_symlinks=False)

    def _put(self, path: Path, text: str) -> None:
        """Replace a file's contents atomically, keeping its permissions."""
        with self._replacing(path) as temporary:
            temporary.write_bytes(text.encode())
            if path.exists():
                shutil.copymode(path, temporary)


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[_Package]:
    """Lock a `vllm` package folder against other ehs-repro runs, and yield it for changing.

    Raise InputError if the package is in the harness's cache of releases, if a file was edited or
    deleted after ehs-repro fixed it, or if a file cannot be written.
    """
    if folder.resolve().is_relative_to(cache_root().resolve()):
        raise InputError(
            f"{folder} is in ehs-repro's cache of vLLM releases, which must stay unmodified for "
            "testing. Name your server's environment with --python."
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
    """Edit the files of the `vllm` package in `folder` to apply the fixes.

    Either all files change or none does. Return each changed file's text before and after.
    """
    with _opened(folder) as package:
        if not (changed := changes(fixes, folder)):
            return {}
        _require_own_folders(folder, changed)
        package.save_originals(changed)
        try:
            for file, (_, after) in changed.items():
                package.write(file, after)
        except BaseException:
            package.undo(changed)
            raise
        return changed


def roll_back(changed: Changes, folder: Path) -> None:
    """Undo one call of `apply` on the `vllm` package in `folder`, and keep the earlier fixes.

    `changed` is that call's result: each file's text before and after.
    """
    with _opened(folder) as package:
        package.undo(changed)


def revert(folder: Path) -> list[str]:
    """Remove every fix from a `vllm` package, and return the files that were restored."""
    with _opened(folder) as package:
        package.restore()
        return [*package.journal.files]
