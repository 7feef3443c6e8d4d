"""Checks the diffs that `ehs-repro fix` makes for bugs in the newest tested vLLM."""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from upstream.running import downloaded_tests, run_tests

from ehs_repro.cases import BugRecord
from ehs_repro.catalog import records
from ehs_repro.catalog.fixes import cases_for, diff_of, diffs_of
from ehs_repro.installations import NEWEST_TESTED, fixing

from .timing import EHS_REPRO, ROOT, Rows, report, run

sys.path.append(str(ROOT))
from tests.helpers import linked_environment

_MAX_TESTS_LISTED = 10


def _open_bugs_with_a_diff() -> list[BugRecord]:
    return [bug for bug in records.all_bugs() if bug.affects(NEWEST_TESTED) and diff_of(bug)]


def measure_cases(scratch: Path) -> Rows:
    """Apply every diff to a temporary vLLM installation, and report each bug's case's verdict."""
    yield ["Case, with every fix applied to vLLM's files", "Verdict"]
    python, _ = linked_environment(scratch / "env")
    names = [bug.name for bug in _open_bugs_with_a_diff()]
    for result in report("fix", *names, "--python", python, "--apply", status=(0, 1, 3))["results"]:
        yield [result["case"], f"{result['verdict']} {result['reason']}".strip()]


def measure_scripts(scratch: Path) -> Rows:
    """Report whether each `--issue` script reproduces its bug, and whether the diff removes it."""
    yield ["Case", "What the `--issue` report says about its reproduction script"]
    for file in cases_for(_open_bugs_with_a_diff(), NEWEST_TESTED):
        text = run(EHS_REPRO, "case", file.name, "--issue", status=(1,))
        yield [file.name, *re.findall("(?:This script|There is no standalone script).*", text)]


def _tests_of_changed_files(changed: Iterable[str]) -> list[str]:
    """Return vLLM's test files that mention a changed module, and its KV connector unit tests.

    `changed` holds paths relative to the `vllm` package.
    """
    modules = ["vllm." + file.removesuffix(".py").replace("/", ".") for file in changed]
    patterns = [rf"{re.escape(module)}\b" for module in modules]
    for package, _, name in (module.rpartition(".") for module in modules):
        patterns.append(rf"from {package} import (\([^)]*|[^\n(]*)\b{name}\b")
    mentions_a_module, root = re.compile("|".join(patterns)), downloaded_tests()
    files = [
        file
        for file in root.glob("tests/**/test_*.py")
        if mentions_a_module.search(file.read_text())
    ]
    files += (root / "tests/v1/kv_connector/unit").rglob("test_*.py")
    return sorted({str(file.relative_to(root)) for file in files})


def measure_upstream(scratch: Path) -> Rows:
    """Check that vLLM's own tests that pass without the diffs also pass with them."""
    yield [
        "Test files",
        "Tests passed without the fixes",
        "Still passed with the fixes",
        "No longer passed",
    ]
    python, package = linked_environment(scratch / "env")
    files = _tests_of_changed_files(fixing.apply(diffs_of(_open_bugs_with_a_diff()), package))

    def passed(chosen: list[str], *options: object, only: Sequence[str] = ()) -> set[str]:
        """Run the test files, and return the ids of the tests that passed."""
        tests = run_tests(chosen, *options, only=only)
        return {test["id"] for test in tests if test["outcome"] == "passed"}

    before = passed(files)
    files_with_a_pass = sorted({test.partition("::")[0] for test in before})
    after = passed(files_with_a_pass, "--python", python, only=[*before])
    regressed = ", ".join(sorted(before - after)[:_MAX_TESTS_LISTED]) or "none"
    yield [str(len(files)), str(len(before)), str(len(after)), regressed]
