"""Looks up in the records what to expect of a case on a given vLLM release."""

from dataclasses import replace

from packaging.version import Version

from ..catalog import records
from ..catalog.loading import CaseFile
from ..installations import NEWEST_TESTED
from ..policy import Expected


def nearest_tested(release: str) -> str:
    """Return the release whose records apply: this one, or the newest tested if this is newer."""
    return min(Version(release).base_version, NEWEST_TESTED, key=Version)


def judged_architectures(release: str) -> list[str]:
    """Return the architectures that have a recorded verdict on this release."""
    return [*records.verdicts(nearest_tested(release))["architectures"]]


def judged_drafters(release: str) -> list[str]:
    """Return the drafters that have a recorded verdict on this release."""
    return [*records.verdicts(nearest_tested(release))["drafters"]]


def expected_of_model(release: str, model: str | None) -> Expected:
    """Return the release's unsupported features, and whether the model has a recorded verdict."""
    had_verdict = model in judged_architectures(release)
    unsupported_features = records.unsupported_features(nearest_tested(release))
    return Expected(release, unsupported_features, had_verdict=had_verdict)


def accepting_a_refused_model(expected: Expected) -> Expected:
    """Return `expected`, changed so that vLLM may refuse the model's architecture.

    A refusal then counts as a skip. Use this for models that a user or a search chose. A model with
    a recorded verdict on this release is still expected to run.
    """
    if expected.had_verdict:
        return expected
    return replace(expected, unsupported_features=[*expected.unsupported_features, "architecture"])


def expected_of(file: CaseFile, release: str, expect_known: bool) -> Expected:
    """Return what is expected of a case on a release. Include its bugs only if `expect_known`."""
    expected = expected_of_model(release, file.case.model)
    is_too_new_for_release = (
        file.is_shipped
        and file.case.has_architecture
        and "architectures" in expected.unsupported_features
    )
    if file.is_drafter:
        expected = replace(expected, had_verdict=file.name in judged_drafters(release))
    if file.every_id or file.is_drafter or is_too_new_for_release:
        expected = accepting_a_refused_model(expected)
    bugs = file.bugs_on(release) if expect_known else []
    return replace(expected, bugs=bugs, is_optional=is_too_new_for_release or file.is_swept)
