"""Finds the test case, among those that come with ehs-repro, for a bug that a search hit."""

from ..catalog.loading import CaseFile
from ..formats.search_results import Failure


def matching_case(failure: Failure, shipped: list[CaseFile]) -> str | None:
    """Return the name of the case in `shipped` that reproduces the same known bug, or None.

    The candidates are the cases whose first listed bug is the failure's bug. Prefer a case whose
    required events (`needs`) all occurred in the failing run, and then the case that requires the
    fewest.
    """
    candidates = [
        file for file in shipped if file.case.bugs and file.case.bugs[0].name == failure.finding.bug
    ]

    def distance(file: CaseFile) -> tuple[bool, int]:
        return not set(file.case.needs) <= set(failure.result.edges), len(file.case.needs)

    return min(candidates, key=distance).name if candidates else None
