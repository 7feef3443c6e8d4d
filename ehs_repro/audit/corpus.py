"""Finds the files to audit under the given folders, following links and removing duplicates."""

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
# A Hugging Face Hub download leaves a lock file in this folder for every file.
_HUB_METADATA_FOLDER = ".cache/huggingface"


@dataclass
class Corpus:
    """The files that were found under the audited folders."""

    paths: list[str] = field(default_factory=list)
    """The files to scan. A file that has several names, through links, appears once."""
    names: list[str] = field(default_factory=list)
    """Every path, including links, for finding gaps among numbered names such as hs_0 and hs_1.

    A folder that holds only links to numbered files is a subset, such as a validation split. Its
    gaps mean nothing, so its names are left out.
    """
    hard_links: dict[str, list[str]] = field(default_factory=dict)
    """The other hard links of each path. A damaged file must be deleted under all its names."""
    only_locked: list[str] = field(default_factory=list)
    """Paths that do not exist but have a lock file, which vLLM leaves behind when a write fails."""
    manifests: list[Path] = field(default_factory=list)
    inaccessible: list[Unjudged] = field(default_factory=list)
    """Folders that could not be listed, and broken links that may have pointed to a folder."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The number of files that were skipped, by reason."""

    def filter_names(self, folder: str, names: list[str]) -> Iterator[str]:
        """Yield the file names in `folder` whose suffix is that of a hidden-state file.

        Of the other names, store the manifests, the `.lock` files whose file is missing and the
        broken links. Count any other name that is not a lock file as skipped.
        """
        for name in names:
            path = Path(folder, name)
            # macOS stores a file's attributes in a second file, with "._" before the name.
            if name.endswith(SUFFIXES) and not name.startswith("._"):
                yield name
            elif name == MANIFEST:
                self.manifests.append(path)
            elif name.endswith(".lock"):
                if name.endswith(".safetensors.lock") and _HUB_METADATA_FOLDER not in folder:
                    self._note_lock(str(path).removesuffix(".lock"))
            # The broken link may have pointed to a folder of hidden states.
            elif not os.path.exists(path) and path.is_symlink():
                self.inaccessible.append(Unjudged(str(path), "it is a broken symbolic link"))
            else:
                self.skipped["another kind of file"] += 1

    def _note_lock(self, locked: str) -> None:
        if not os.path.lexists(locked):
            self.only_locked.append(locked)

    def add_folders(self, folders: list[list[str]]) -> None:
        """Fill in `paths`, `names` and `hard_links`, given the list of paths in each folder.

        If a file has several names, the name in the largest folder is scanned. A symbolic link is
        chosen only if the file has no other name.
        """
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

        def is_alias(name: str) -> bool:
            """Return True if `name` is only a second name for a file that has its own name.

            That is a hard link which is scanned under another name, or a symbolic link to a
            numbered file such as hs_7.safetensors. A symbolic link to an unnumbered file, as in the
            Hugging Face Hub's cache of blobs, counts as the file itself.
            """
            if name in links:
                return number_of(Path(name).readlink()) is not None
            return name not in kept

        complete_folders = (each for each in folders if not all(map(is_alias, each)))
        self.names = sorted(name for each in complete_folders for name in each)


def _identity(path: str) -> object:
    """Return a key that is equal for all paths that lead to the same file."""
    try:
        status = Path(path).stat()
    except OSError:
        return path
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def find_files(roots: list[Path]) -> Corpus:
    """Search `roots`, which may be folders or single files, recursively for files to audit."""
    corpus, visited = Corpus(), set()
    files: dict[str, str] = {}

    def record_error(error: OSError) -> None:
        corpus.inaccessible.append(
            Unjudged(error.filename, f"it cannot be listed: {error.strerror}")
        )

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
        for folder, folders, names in os.walk(root, onerror=record_error, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                folders.clear()
                continue
            visited.add(real)
            for name in corpus.filter_names(folder, names):
                files.setdefault(f"{real}/{name}", str(Path(folder, name)))
    by_folder = defaultdict(list)
    for real_path, path in files.items():
        by_folder[real_path.rpartition("/")[0]].append(path)
    corpus.add_folders([*by_folder.values()])
    return corpus
