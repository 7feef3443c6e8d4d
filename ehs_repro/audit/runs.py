"""Which files one run made, and which of them are unlike the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path

from ..formats.audit_results import Finding, Run, Scanned
from .numbering import Numbering

ENOUGH_TO_BE_MEANT = 3
"""So many files that differ in the same way may be another run, saved in the same place."""

Files = list[Scanned]


def grouped(files: Iterable[Scanned], key: Callable[[Scanned], Hashable]) -> list[Files]:
    groups = defaultdict(list)
    for file in files:
        groups[key(file)].append(file)
    return [*groups.values()]


def form_of(file: Scanned) -> tuple[str, tuple[int, ...]]:
    return str(file.dtype), tuple(file.row_shape or ())


def _usual_form(files: Files) -> tuple[str, tuple[int, ...]]:
    return Counter(map(form_of, files)).most_common(1)[0][0]


def by_names(scanned: Files, numberings: list[Numbering]) -> list[Files]:
    """A folder's files of one layout, with those of folders that go on with its numbering."""
    home = {path: number for number, each in enumerate(numberings) for path in each.values()}
    runs: list[Files] = []
    readable = (file for file in scanned if file.row_shape)
    for files in grouped(readable, lambda f: (f.layout, home.get(Path(f.path), f.folder))):
        usual = {each[0].folder: _usual_form(each) for each in grouped(files, lambda f: f.folder)}
        runs += grouped(files, lambda file: usual[file.folder])  # noqa: B023
    return runs


def without_other_runs(files: Files, conflicts: list[Finding]) -> list[Files]:
    """A folder stands alone if most of its files disagree, but only with other folders'."""
    doubted = {finding.path for finding in conflicts if not finding.certain}
    folders = grouped(files, lambda file: file.folder)
    apart = {
        each[0].folder
        for each in folders
        if 2 * sum(file.path in doubted for file in each) > len(each)
    }
    return grouped(files, lambda file: file.folder if file.folder in apart else None)


def oddities(files: Files) -> Iterator[Finding]:
    """Report files of an unusual shape or dtype, in doubt, as another run may have made them."""
    wide = [file for file in files if not str(file.dtype).startswith("F8")]
    for kind, among, of in (
        ("odd-shape", files, lambda f: str(f.row_shape)),
        ("odd-dtype", wide, lambda f: f.dtype),
    ):
        counts = Counter(map(of, among))
        for usual, count in counts.most_common(1):
            for file in (file for file in among if of(file) != usual):
                detail = f"{of(file)}, where {count} have {usual}"
                yield Finding(file.path, kind, detail=detail, certain=False)


def summary_of(files: Files) -> Run:
    dtype, row_shape = _usual_form(files)
    return Run(sorted({file.folder for file in files}), len(files), [*row_shape], dtype)
