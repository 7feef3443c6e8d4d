"""The command line of scripts/upstream-tests."""

import sys
from collections import Counter

from ehs_repro.reports.documents import markdown_table

from .running import FOLDERS, downloaded_tests, run_tests

OUTCOMES = ("passed", "failed", "skipped", "needs a download")


def main() -> None:
    """Run the tests, and print the reasons for skips and failures, then a table of outcomes."""
    root, chosen = downloaded_tests(), sys.argv[1:] or FOLDERS
    tests = run_tests(chosen)
    for outcome in ("skipped", "failed"):
        reasons = Counter(
            f"{test['id'].partition('::')[0]}: {test['reason']}"
            for test in tests
            if test["outcome"] == outcome
        )
        for reason, count in sorted(reasons.items()):
            print(f"{count:>4} {outcome} in {reason}")
    rows = []
    for path in chosen:
        counts = Counter(test["outcome"] for test in tests if test["id"].startswith(path))
        rows.append([path, *(str(counts[outcome]) for outcome in OUTCOMES)])
    print(f"\n{markdown_table(['Tests', *OUTCOMES], rows)}\nEach file's log is in {root / 'logs'}.")


main()
