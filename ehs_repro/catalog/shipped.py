"""Lists the test cases, known bugs, fixes and patches that come with ehs-repro.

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
    """Return the paths of ehs-repro's own test cases by name.

    The five basic cases that CORE lists come first, and those that the newest tested vLLM still
    fails come last.
    """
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
    """Return the paths of the TOML files with edits to vLLM's source, by fix name.

    Python patches, which change vLLM only in memory, are not included.
    """
    return {file.stem: file for file in sorted((CASES / "records" / "fixes").glob("*.toml"))}


def patch_files() -> dict[str, Path]:
    """Return everything that `--patch` accepts by name: Python patches and source fixes."""
    files = (_PACKAGE / "worker" / "patches").glob("[a-z]*.py")
    in_python = {file.stem.replace("_", "-"): file for file in files}
    return dict(sorted((in_python | fix_files()).items()))
