"""Looks up what is known about a vLLM release: its bugs, missing features and past verdicts.

The files in cases/records hold these facts, and `policy.py` judges results against them.
"""

from dataclasses import replace

from packaging.version import Version

from ..catalog import records
from ..catalog.architectures import gpu_model_for
from ..catalog.loading import CaseFile
from ..installations import NEWEST_TESTED
from ..policy import Expected


def nearest_tested(release: str) -> str:
    """Return the vLLM release to look up in cases/records: `release`, capped at the newest tested.

    Suffixes such as `.dev7` are dropped.
    """
    return min(Version(release).base_version, NEWEST_TESTED, key=Version)


def judged_architectures(release: str) -> list[str]:
    """Return the architectures that cases/records/verdicts lists as run on this vLLM release."""
    return [*records.verdicts(nearest_tested(release))["architectures"]]


def judged_drafters(release: str) -> list[str]:
    """Return the drafters that cases/records/verdicts lists as run on this vLLM release."""
    return [*records.verdicts(nearest_tested(release))["drafters"]]


def has_passed(file: CaseFile, release: str) -> bool:
    """Return True for a shipped case that cases/records/verdicts lists as passing on a release."""
    recorded = records.verdicts(nearest_tested(release))["cases"]
    return file.is_shipped and recorded.get(file.name) == "pass"


def expected_of_model(release: str, model: str | None) -> Expected:
    """Return which skips are acceptable for this model on this vLLM release.

    The result holds the features that the release is known not to support, such as chunked prefill,
    and whether the model is known to run on it.
    """
    had_verdict = model in judged_architectures(release)
    unsupported_features = records.unsupported_features(nearest_tested(release))
    return Expected(release, unsupported_features, had_verdict=had_verdict)


def accepting_a_refused_model(expected: Expected) -> Expected:
    """Return `expected`, changed so that vLLM may refuse the model's architecture.

    A refusal then counts as a skip instead of an error. Use this for models that a user or a search
    chose. A model that is known to run on this release is still expected to run.
    """
    if expected.had_verdict:
        return expected
    return replace(expected, unsupported_features=[*expected.unsupported_features, "architecture"])


def expected_of(file: CaseFile, release: str, expect_known: bool) -> Expected:
    """Return which skips and failures are acceptable for a case on this vLLM release.

    With `expect_known`, the case must show the bugs that are recorded for it on this release, and
    may fail because of them. Without it, no failure is acceptable.
    """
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
    gpu_model = gpu_model_for(file.case)
    bugs = [bug for bug in bugs if gpu_model in (bug.cards or [gpu_model])]
    return replace(expected, bugs=bugs, is_optional=is_too_new_for_release or file.is_swept)
