"""The diffs of open bugs: in a real environment, in reports, and under vLLM's own tests."""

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

_MOST_NAMED = 10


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


def _tests_of_changed_files(changed: Iterable[str]) -> list[str]:
    """Return vLLM's test files that name a changed module, or that test a connector."""
    modules = ["vllm." + file.removesuffix(".py").replace("/", ".") for file in changed]
    patterns = [rf"{re.escape(module)}\b" for module in modules]
    for package, _, name in (module.rpartition(".") for module in modules):
        patterns.append(rf"from {package} import (\([^)]*|[^\n(]*)\b{name}\b")
    names_one, root = re.compile("|".join(patterns)), downloaded_tests()
    files = [file for file in root.glob("tests/**/test_*.py") if names_one.search(file.read_text())]
    files += (root / "tests/v1/kv_connector/unit").rglob("test_*.py")
    return sorted({str(file.relative_to(root)) for file in files})


def measure_upstream(scratch: Path) -> Rows:
    yield ["Test files", "Passed without the diffs", "With them", "Lost"]
    python, package = linked_environment(scratch / "env")
    files = _tests_of_changed_files(fixing.apply(diffs_of(_with_a_diff()), package))

    def passed(chosen: list[str], *options: object, only: Sequence[str] = ()) -> set[str]:
        tests = run_tests(chosen, *options, only=only)
        return {test["id"] for test in tests if test["outcome"] == "passed"}

    before = passed(files)
    with_a_pass = sorted({test.partition("::")[0] for test in before})
    after = passed(with_a_pass, "--python", python, only=[*before])
    lost = ", ".join(sorted(before - after)[:_MOST_NAMED]) or "none"
    yield [str(len(files)), str(len(before)), str(len(after)), lost]
