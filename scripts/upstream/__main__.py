"""The command line of scripts/upstream-tests."""

import argparse
from collections import Counter

from ehs_repro.reports.documents import markdown_table
from ehs_repro.virtual_gpu import GPU_MODELS

from .running import FOLDERS, downloaded_tests, run_tests

OUTCOMES = ("passed", "failed", "skipped", "needs a download")


def main() -> None:
    """Run the tests, and print the reasons for skips and failures, then a table of outcomes."""
    parser = argparse.ArgumentParser("scripts/upstream-tests")
    parser.add_argument("--card", choices=GPU_MODELS, default="l40s", help="The GPU to emulate.")
    parser.add_argument("paths", nargs="*", default=FOLDERS, help="vLLM's test files or folders.")
    options = parser.parse_args()
    root, chosen = downloaded_tests(), options.paths
    tests = run_tests(chosen, "--card", options.card)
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
