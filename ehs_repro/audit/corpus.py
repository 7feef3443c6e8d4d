"""Finds a corpus's files, and what shows only when they are compared."""

import itertools
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from ..audits import Finding, Scanned
from ..errors import InputError
from .scan import is_being_written

_NUMBERED = re.compile(r"hs_(\d+)\.safetensors")
_LONGEST_LISTED_GAP = 100_000


def find_files(roots: list[Path]) -> tuple[list[str], list[Finding]]:
    """The files, each once, and a finding for each folder that cannot be listed."""
    files: dict[str, str] = {}
    unlisted: list[Finding] = []
    visited: set[str] = set()

    def refuse(error: OSError) -> None:
        unlisted.append(Finding(error.filename, "unreadable", detail=error.strerror or ""))

    for root in roots:
        if not root.exists():
            raise InputError(f"{root} does not exist.")
        if not root.is_dir():
            files.setdefault(str(root.parent.resolve() / root.name), str(root))
            continue
        for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(folder)) in visited:
                folders.clear()
                continue
            visited.add(real)
            # A model's weights are safetensors too, and are often kept beside its states.
            weights = "config.json" in names
            for name in names:
                if name.endswith(".safetensors") and not (weights and name.startswith("model")):
                    files.setdefault(f"{real}/{name}", str(Path(folder, name)))
    return sorted(files.values()), unlisted


def oddities(scanned: list[Scanned]) -> Iterator[Finding]:
    shaped = [file for file in scanned if file.row_shape]
    for kind, of in (("odd-shape", lambda f: str(f.row_shape)), ("odd-dtype", lambda f: f.dtype)):
        for usual, count in Counter(map(of, shaped)).most_common(1):
            for file in shaped:
                if of(file) != usual:
                    yield Finding(file.path, kind, detail=f"{of(file)}, where {count} have {usual}")


def gaps(paths: list[str]) -> Iterator[Finding]:
    """Between each folder's lowest and highest number: a shard need not start at zero."""
    numbers = defaultdict(set)
    for path in map(Path, paths):
        if numbered := _NUMBERED.fullmatch(path.name):
            numbers[path.parent].add(int(numbered[1]))
    for folder, present in numbers.items():
        ordered = sorted(present)
        for before, after in itertools.pairwise(ordered):
            missing, detail = range(before + 1, after), ""
            if after - before > _LONGEST_LISTED_GAP:
                missing, detail = missing[:1], f"and every number up to {after - 1}"
            for number in missing:
                if not is_being_written(absent := str(folder / f"hs_{number}.safetensors")):
                    yield Finding(absent, "missing-file", detail=detail)
