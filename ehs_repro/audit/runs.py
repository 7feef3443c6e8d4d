"""Groups files into generation runs, and finds the files that differ from the rest of their run.

A run is a set of files that seem to come from one job, with one model and one list of layer ids.
Only within a run are files expected to agree with each other.
"""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from ..formats.audit_results import Finding, Run, Scanned
from .grouping import group_by
from .numbering import Numbering

MIN_FILES_OF_ANOTHER_RUN = 3
"""If this many files differ in the same way, they may be healthy files from another job."""

Files = list[Scanned]


def format_of(file: Scanned) -> tuple[str, tuple[int, ...]]:
    """Return the file's dtype and the shape of one token's states, (layers, hidden size)."""
    return str(file.dtype), tuple(file.row_shape or ())


def _most_common_format(files: Files) -> tuple[str, tuple[int, ...]]:
    return Counter(map(format_of, files)).most_common(1)[0][0]


def group_by_path(scanned: Files, numberings: list[Numbering]) -> list[Files]:
    """Group the readable files by the generation job that seems to have written them.

    Files belong together if they have the same tool's layout and are in one folder, or in several
    folders that share one sequence of numbered names (an item of `numberings`). A folder in which
    the most common dtype or row shape is different forms a separate group.
    """
    numbering_index = {
        path: number for number, each in enumerate(numberings) for path in each.values()
    }
    runs: list[Files] = []
    readable = (file for file in scanned if file.row_shape)
    for files in group_by(
        readable, lambda f: (f.layout, numbering_index.get(Path(f.path), f.folder))
    ).values():
        folders = group_by(files, lambda file: file.folder)
        most_common = {folder: _most_common_format(each) for folder, each in folders.items()}
        runs += group_by(files, lambda file: most_common[file.folder]).values()  # noqa: B023
    return runs


def split_off_other_runs(files: Files, conflicts: list[Finding]) -> list[Files]:
    """Split `files` into groups, with one for each folder that seems to come from another job.

    `conflicts` holds the findings for rows that differ from other files' rows for the same tokens.
    A folder is split off if most of its files have such a finding with `certain=False`, which means
    that a different model could explain it. The remaining files form one group.
    """
    uncertain = {finding.path for finding in conflicts if not finding.certain}
    separate = {
        folder
        for folder, each in group_by(files, lambda file: file.folder).items()
        if 2 * sum(file.path in uncertain for file in each) > len(each)
    }
    return [*group_by(files, lambda f: f.folder if f.folder in separate else None).values()]


def unusual_formats(files: Files) -> Iterator[Finding]:
    """Yield a finding for each file whose dtype or [layers, hidden] differs from most `files`.

    The findings have `certain=False`, because the file may be a healthy one from another generation
    job. fp8 files are left out of the comparison of dtypes.
    """
    not_fp8 = [file for file in files if not str(file.dtype).startswith("F8")]
    for kind, among, value_of in (
        ("odd-shape", files, lambda f: str(f.row_shape)),
        ("odd-dtype", not_fp8, lambda f: f.dtype),
    ):
        counts = Counter(map(value_of, among))
        for most_common, count in counts.most_common(1):
            for file in (file for file in among if value_of(file) != most_common):
                detail = (
                    f"it has {value_of(file)}, but {count} of the other files have {most_common}"
                )
                yield Finding(file.path, kind, detail=detail, certain=False)


def summary_of(files: Files) -> Run:
    dtype, row_shape = _most_common_format(files)
    return Run(sorted({file.folder for file in files}), len(files), [*row_shape], dtype)
