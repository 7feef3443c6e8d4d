"""The diffs of open bugs: in a real environment, in reports, and under vLLM's own tests."""

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from upstream.running import FOLDERS, run_tests

from ehs_repro.cases import BugRecord
from ehs_repro.catalog import records
from ehs_repro.catalog.fixes import cases_for, diff_of, diffs_of
from ehs_repro.targets import NEWEST_TESTED, fixing

from .timing import EHS_REPRO, ROOT, Rows, report, run

sys.path.append(str(ROOT))
from tests.helpers import linked_environment


def _with_a_diff() -> list[BugRecord]:
    return [bug for bug in records.all_bugs() if bug.affects(NEWEST_TESTED) and diff_of(bug)]


def measure_cases(scratch: Path) -> Rows:
    yield ["Case, with every diff applied and no patch", "Verdict"]
    python, _ = linked_environment(scratch / "env")
    names = [bug.name for bug in _with_a_diff()]
    for result in report("fix", *names, "--python", python, "--apply", status=(0, 1, 3))["results"]:
        yield [result["case"], f"{result['verdict']} {result['reason']}".strip()]


def measure_scripts(scratch: Path) -> Rows:
    yield ["Case", "What `--issue` says of its script"]
    for file in cases_for(_with_a_diff(), NEWEST_TESTED):
        text = run(EHS_REPRO, "case", file.name, "--issue", status=(1,))
        yield [file.name, *re.findall("(?:This script|There is no standalone script).*", text)]


def measure_upstream(scratch: Path) -> Rows:
    yield ["Passed without the diffs", "With them", "Lost"]
    python, package = linked_environment(scratch / "env")
    fixing.apply(diffs_of(_with_a_diff()), package)

    def passed(*options: object, only: Sequence[str] = ()) -> set[str]:
        tests = run_tests(FOLDERS, *options, only=only)
        return {test["id"] for test in tests if test["outcome"] == "passed"}

    before = passed()
    after = passed("--python", python, only=[*before])
    yield [str(len(before)), str(len(after)), ", ".join(sorted(before - after)) or "none"]
