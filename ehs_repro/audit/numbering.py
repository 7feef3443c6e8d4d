"""Finds missing files, from gaps in file numbers, a dataset's length, a manifest or a lock file."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError
from ..formats.audit_results import Finding
from ..saved_files.scan import is_being_written
from .grouping import group_by

_NUMBERED = re.compile(r"hs_(\d{1,18})\.safetensors|data_(\d{1,18})\.(?:pt|ckpt(?:\.gz)?)")
_LONG_GAP = 16

Numbering = dict[int, Path]
"""A sequence of numbered files, such as hs_0 and hs_1, by number. It may span several folders."""


def number_of(path: Path) -> int | None:
    """Return the number in a file name such as hs_12.safetensors, or None for other names."""
    found = _NUMBERED.fullmatch(path.name)
    return int(found[1] or found[2]) if found else None


def _split_into_numberings(paths: list[Path], depth: int = 0) -> Iterator[Numbering]:
    """Yield {number: path} for files with numbered names, such as hs_0 and hs_1.

    If a number occurs in several folders, the files form several sequences. The paths are then
    split by their folder at level `depth`, recursively, and each part is yielded separately.
    """
    numbering = {number_of(path) or 0: path for path in paths}
    if len(numbering) == len(paths) or len({path.parent for path in paths}) == 1:
        yield numbering
        return
    for part in group_by(paths, lambda path: path.parent.parts[: depth + 1]).values():
        yield from _split_into_numberings(part, depth + 1)


def numberings(paths: list[str]) -> Iterator[Numbering]:
    """Yield {number: path} for each sequence of numbered files (hs_0, hs_1, ...) among `paths`.

    Files with different suffixes belong to different sequences.
    """
    numbered = (path for path in map(Path, paths) if number_of(path) is not None)
    for same in group_by(numbered, lambda path: path.suffixes[0]).values():
        yield from _split_into_numberings(same)


def gaps(numbering: Numbering, length: int | None) -> Iterator[Finding]:
    """Yield a finding for each file that is missing from a sequence such as hs_0, hs_1, hs_3.

    A gap of 16 or more files gives a single finding. `length` is the number of rows in the dataset.
    If it is None, only gaps between the lowest and the highest number count, because a shard need
    not start at zero.
    """
    present = sorted(number for number in numbering if length is None or number < length)
    folders = {path.parent for path in numbering.values()}
    for before, after in itertools.pairwise(present if length is None else [-1, *present, length]):
        if after - before == 1:
            continue
        neighbour = numbering.get(before) or numbering.get(after) or next(iter(numbering.values()))
        is_long_gap = after - before > _LONG_GAP
        for number in range(before + 1, after)[: 1 if is_long_gap else None]:
            path = neighbour.with_name(re.sub(r"\d+", str(number), neighbour.name, count=1))
            if is_long_gap:
                detail = f"the files after it are missing too, up to number {after - 1}"
                yield Finding(str(path), "missing-file", detail=detail, numbers=(number, after - 1))
            elif not any(_exists_or_is_being_written(folder / path.name) for folder in folders):
                yield Finding(str(path), "missing-file")


def _exists_or_is_being_written(path: Path) -> bool:
    """Return True if the file has appeared since the folder was listed, or is being written."""
    return os.path.lexists(path) or is_being_written(str(path))


def only_locked(paths: Iterable[str]) -> Iterator[Finding]:
    """Yield a `missing-file` finding for each of `paths`, of which only the `.lock` file was found.

    A path that has since appeared, or is being written, is left out. The finding has
    `certain=False`, because a client may have moved the file away and left the lock file.
    """
    detail = "only its .lock file exists, so the write may have failed"
    for path in sorted(paths):
        if not _exists_or_is_being_written(Path(path)):
            yield Finding(path, "missing-file", detail=detail, certain=False)


def missing_from(manifest: Path) -> Iterator[Finding]:
    """Yield a finding for each file that a TorchSpec manifest lists but that does not exist.

    TorchSpec adds a file to its manifest only after the file is complete.
    """
    try:
        lines = manifest.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"{manifest} cannot be read: {error.strerror}.") from error
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:  # The line is blank, incomplete, or from another tool.
            continue
        match entry:
            case {"file": str(name), "data_id": data_id} if not os.path.lexists(
                manifest.parent / name
            ):
                yield Finding(
                    str(manifest.parent / name),
                    "missing-file",
                    detail=f"{manifest.name} lists it with data_id {data_id}",
                )
