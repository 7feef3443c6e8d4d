"""Which files are missing: by their numbers, by a dataset's length, or by a manifest."""

import itertools
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ..errors import InputError
from ..formats.audit_results import Finding
from ..saved_files.scan import is_being_written

_NUMBERED = re.compile(r"hs_(\d{1,18})\.safetensors|data_(\d{1,18})\.(?:pt|ckpt(?:\.gz)?)")
_MOST_ONE_BY_ONE = 16

Numbering = dict[int, Path]


def number_of(path: Path) -> int | None:
    found = _NUMBERED.fullmatch(path.name)
    return int(found[1] or found[2]) if found else None


def _joined(paths: list[Path], depth: int = 0) -> Iterator[Numbering]:
    """Folders share a numbering unless a number comes twice. Then each subtree is tried alone."""
    numbering = {number_of(path) or 0: path for path in paths}
    if len(numbering) == len(paths) or len({path.parent for path in paths}) == 1:
        yield numbering
        return
    subtrees = defaultdict(list)
    for path in paths:
        subtrees[path.parent.parts[: depth + 1]].append(path)
    for part in subtrees.values():
        yield from _joined(part, depth + 1)


def numberings(paths: list[str]) -> Iterator[Numbering]:
    by_kind = defaultdict(list)
    for path in map(Path, paths):
        if number_of(path) is not None:
            by_kind[path.suffixes[0]].append(path)
    for same in by_kind.values():
        yield from _joined(same)


def gaps(numbering: Numbering, length: int | None) -> Iterator[Finding]:
    """With no length, only between the lowest and the highest: a shard need not start at zero."""
    present = sorted(number for number in numbering if length is None or number < length)
    folders = {path.parent for path in numbering.values()}
    for before, after in itertools.pairwise(present if length is None else [-1, *present, length]):
        if after - before == 1:
            continue
        beside = numbering.get(before) or numbering.get(after) or next(iter(numbering.values()))
        is_run = after - before > _MOST_ONE_BY_ONE
        for number in range(before + 1, after)[: 1 if is_run else None]:
            path = beside.with_name(re.sub(r"\d+", str(number), beside.name, count=1))
            if is_run:
                detail = f"and every number up to {after - 1}"
                yield Finding(str(path), "missing-file", detail=detail, numbers=(number, after - 1))
            elif not any(_is_on_its_way(folder / path.name) for folder in folders):
                yield Finding(str(path), "missing-file")


def _is_on_its_way(path: Path) -> bool:
    return os.path.lexists(path) or is_being_written(str(path))


def only_locked(paths: Iterable[str]) -> Iterator[Finding]:
    """Report files that have only a lock, in doubt, since a client may have moved them."""
    detail = "only its lock exists, as after a failed write"
    for path in sorted(paths):
        if not _is_on_its_way(Path(path)):
            yield Finding(path, "missing-file", detail=detail, certain=False)


def missing_from(manifest: Path) -> Iterator[Finding]:
    """TorchSpec lists each record once it is whole."""
    try:
        lines = manifest.read_bytes().splitlines()
    except OSError as error:
        raise InputError(f"{manifest} cannot be read: {error.strerror}.") from error
    for line in lines:
        try:
            entry = json.loads(line)
        except ValueError:  # Blank, torn, or another tool's.
            continue
        match entry:
            case {"file": str(name), "data_id": data_id} if not os.path.lexists(
                manifest.parent / name
            ):
                yield Finding(
                    str(manifest.parent / name), "missing-file", detail=f"data_id {data_id}"
                )
