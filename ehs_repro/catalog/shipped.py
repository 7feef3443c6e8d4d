"""Lists the case files, records and patches that come with the harness.

Shell completion imports this module, so it must stay fast to import.
"""

from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_IN_WHEEL = _PACKAGE / "shipped_cases"
CASES = _IN_WHEEL if _IN_WHEEL.is_dir() else _PACKAGE.parent / "cases"
OPEN_CASES = CASES / "open"
SKIPS = CASES / "records" / "skips.toml"
VERDICTS = CASES / "records" / "verdicts"
CORE = ("eager", "graph-current", "graph-masked", "max-len-boundary", "block-table-overflow")


def case_files() -> dict[str, Path]:
    """Return the shipped case files by name: the core cases first, and the open cases last."""
    files = [CASES / f"{name}.toml" for name in CORE]
    for folder in (CASES, OPEN_CASES):
        files += sorted(folder.glob("*.toml"), key=lambda file: file.stem)
    return {file.stem: file for file in files}


def is_open(case: Path) -> bool:
    """Return whether a case file is in cases/open, which means that the newest vLLM fails it."""
    return case.parent == OPEN_CASES


def bug_files() -> dict[str, Path]:
    return {file.stem: file for file in sorted((CASES / "records" / "bugs").glob("*.toml"))}


def fix_files() -> dict[str, Path]:
    """Return the source fixes by name. Python patches are not included."""
    return {file.stem: file for file in sorted((CASES / "records" / "fixes").glob("*.toml"))}


def patch_files() -> dict[str, Path]:
    """Return everything that `--patch` accepts by name: Python patches and source fixes."""
    files = (_PACKAGE / "worker" / "patches").glob("[a-z]*.py")
    in_python = {file.stem.replace("_", "-"): file for file in files}
    return dict(sorted((in_python | fix_files()).items()))
