"""Finds a corpus's files."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from ..formats.audit_results import Unjudged
from ..saved_files.layouts import SUFFIXES
from .numbering import number_of

MANIFEST = "manifest.jsonl"
_HUB_BOOKKEEPING = ".cache/huggingface"  # A download leaves a lock there for each file.


@dataclass
class Corpus:
    paths: list[str] = field(default_factory=list)
    """One for each file, however many names it has."""
    names: list[str] = field(default_factory=list)
    """Those of links too, unless a folder is a mere selection of links."""
    hard_links: dict[str, list[str]] = field(default_factory=dict)
    """A file's other names, under which it would outlive its deletion."""
    only_locked: list[str] = field(default_factory=list)
    """Files that have a lock but do not exist. vLLM leaves that when a write fails."""
    manifests: list[Path] = field(default_factory=list)
    unlisted: list[Unjudged] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def sort_out(self, folder: str, names: list[str]) -> Iterator[str]:
        for name in names:
            path = Path(folder, name)
            # macOS keeps a file's attributes beside it, under its name with this prefix.
            if name.endswith(SUFFIXES) and not name.startswith("._"):
                yield name
            elif name == MANIFEST:
                self.manifests.append(path)
            elif name.endswith(".lock"):
                if name.endswith(".safetensors.lock") and _HUB_BOOKKEEPING not in folder:
                    self._note_lock(str(path).removesuffix(".lock"))
            elif not os.path.exists(path) and path.is_symlink():  # It may have been a folder.
                self.unlisted.append(Unjudged(str(path), "it is a link to nothing"))
            else:
                self.skipped["another kind of file"] += 1

    def _note_lock(self, locked: str) -> None:
        if not os.path.lexists(locked):
            self.only_locked.append(locked)

    def take(self, folders: list[list[str]]) -> None:
        """Of a file's names, the one in the largest folder is kept, and a symbolic link last."""
        names = [name for each in sorted(folders, key=len, reverse=True) for name in sorted(each)]
        links = {name for name in names if Path(name).is_symlink()}
        first_name: dict[object, str] = {}
        for name in sorted(names, key=links.__contains__):
            if (
                first := first_name.setdefault(_identity(name), name)
            ) != name and name not in links:
                self.hard_links.setdefault(first, []).append(name)
        self.paths = sorted(first_name.values())
        kept = set(self.paths)

        def is_selected(name: str) -> bool:
            """A link into a store of unnamed files, as the Hub's cache has, is the file itself."""
            if name in links:
                return number_of(Path(name).readlink()) is not None
            return name not in kept

        whole = (each for each in folders if not all(map(is_selected, each)))
        self.names = sorted(name for each in whole for name in each)


def _identity(path: str) -> object:
    try:
        status = Path(path).stat()
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def find_files(roots: list[Path]) -> Corpus:
    corpus, visited = Corpus(), set()
    files: dict[str, str] = {}

    def refuse(error: OSError) -> None:
        corpus.unlisted.append(Unjudged(error.filename, f"it cannot be listed: {error.strerror}"))

    for root in roots:
        try:
            root.stat()
        except OSError as error:
            missing = isinstance(error, FileNotFoundError)
            raise InputError(
                f"{root} {'does not exist' if missing else f'cannot be read: {error.strerror}'}."
            ) from error
        if not root.is_dir():
            files.setdefault(str(root.parent.resolve() / root.name), str(root))
            continue
        for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                folders.clear()
                continue
            visited.add(real)
            for name in corpus.sort_out(folder, names):
                files.setdefault(f"{real}/{name}", str(Path(folder, name)))
    by_folder = defaultdict(list)
    for real_path, path in files.items():
        by_folder[real_path.rpartition("/")[0]].append(path)
    corpus.take([*by_folder.values()])
    return corpus
