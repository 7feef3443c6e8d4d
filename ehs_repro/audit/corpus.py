"""Finds a corpus's files, and those that are unlike the rest."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import InputError
from ..formats.audit_results import Finding, Scanned, Unjudged
from .layouts import SUFFIXES

MANIFEST = "manifest.jsonl"


@dataclass
class Corpus:
    paths: list[str] = field(default_factory=list)
    manifests: list[Path] = field(default_factory=list)
    dangling: list[Finding] = field(default_factory=list)
    unlisted: list[Unjudged] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def sort_out(self, folder: str, names: list[str]) -> Iterator[str]:
        for name in names:
            path = Path(folder, name)
            # A model's weights are safetensors too, and are often kept beside its states.
            if (
                name.endswith(".safetensors")
                and name.startswith("model")
                and "config.json" in names
            ):
                self.skipped["a model's weights"] += 1
            elif name.endswith(SUFFIXES):
                yield name
            elif name == MANIFEST:
                self.manifests.append(path)
            elif name.endswith(".lock"):
                continue
            elif not os.path.exists(path) and path.is_symlink():  # It may have been a folder.
                self.dangling.append(
                    Finding(str(path), "unreadable", detail="it is a link to nothing")
                )
            else:
                self.skipped["another kind of file"] += 1


def find_files(roots: list[Path]) -> Corpus:
    """Each file once, however many links lead to its folder."""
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
    corpus.paths = sorted(files.values())
    return corpus


def by_layout(scanned: list[Scanned]) -> list[list[Scanned]]:
    groups = defaultdict(list)
    for file in scanned:
        if file.row_shape:
            groups[file.layout].append(file)
    return list(groups.values())


def oddities(files: list[Scanned]) -> Iterator[Finding]:
    """Among files of one layout. A part in fp8 is no more odd than another layout."""
    wide = [file for file in files if not str(file.dtype).startswith("F8")]
    for kind, among, of in (
        ("odd-shape", files, lambda f: str(f.row_shape)),
        ("odd-dtype", wide, lambda f: f.dtype),
    ):
        for usual, count in Counter(map(of, among)).most_common(1):
            for file in among:
                if of(file) != usual:
                    yield Finding(file.path, kind, detail=f"{of(file)}, where {count} have {usual}")
