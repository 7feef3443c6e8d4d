"""Which shipped case shows the recorded bug that a search has found."""

from ..catalog.loading import CaseFile
from ..formats.search_results import Failure


def matching_case(failure: Failure, shipped: list[CaseFile]) -> str | None:
    """Of the cases that are about its bug, the plainest whose conditions it has met."""
    about_it = [
        file for file in shipped if file.case.bugs and file.case.bugs[0].name == failure.finding.bug
    ]

    def distance(file: CaseFile) -> tuple[bool, int]:
        return not set(file.case.needs) <= set(failure.result.edges), len(file.case.needs)

    return min(about_it, key=distance).name if about_it else None
