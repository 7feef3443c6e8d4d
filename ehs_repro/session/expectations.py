"""What the records say to expect of a case on a release."""

from dataclasses import replace

from packaging.version import Version

from ..catalog import records
from ..catalog.loading import CaseFile
from ..policy import Expected
from ..targets import NEWEST_TESTED


def nearest_tested(release: str) -> str:
    """Later code is held to the records of the newest tested release."""
    return min(Version(release).base_version, NEWEST_TESTED, key=Version)


def judged_architectures(release: str) -> list[str]:
    return [*records.verdicts(nearest_tested(release))["architectures"]]


def judged_drafters(release: str) -> list[str]:
    return [*records.verdicts(nearest_tested(release))["drafters"]]


def expected_of_model(release: str, model: str | None) -> Expected:
    had_verdict = model in judged_architectures(release)
    lacking = records.lacking_features(nearest_tested(release))
    return Expected(release, lacking, had_verdict=had_verdict)


def accepting_a_refused_model(expected: Expected) -> Expected:
    """For a model that is not ours to choose. vLLM may refuse it, unless it has run it before."""
    if expected.had_verdict:
        return expected
    return replace(expected, lacking=[*expected.lacking, "architecture"])


def expected_of(file: CaseFile, release: str, expect_known: bool) -> Expected:
    expected = expected_of_model(release, file.case.model)
    is_ahead = (
        file.is_shipped and file.case.has_architecture and "architectures" in expected.lacking
    )
    if file.is_drafter:
        expected = replace(expected, had_verdict=file.name in judged_drafters(release))
    if file.every_id or file.is_drafter or is_ahead:
        expected = accepting_a_refused_model(expected)
    bugs = file.bugs_on(release) if expect_known else []
    return replace(expected, bugs=bugs, is_optional=is_ahead or file.is_swept)
