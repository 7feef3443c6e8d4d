"""Reads cases/records: each vLLM release's known bugs, unsupported features and verdicts."""

import functools
import tomllib

from packaging.specifiers import SpecifierSet

from ..cases import BugRecord, BugReference, Case, is_among
from ..errors import InputError, did_you_mean
from . import shipped


@functools.cache
def bug(name: str) -> BugRecord:
    """Load the shipped bug record with this name."""
    files = shipped.bug_files()
    if name not in files:
        raise InputError(
            f"The bugs list names {name!r}, but no such bug is recorded.{did_you_mean(name, files)}"
        )
    return BugRecord.model_validate(tomllib.loads(files[name].read_text("utf-8")) | {"name": name})


@functools.cache
def all_bugs() -> list[BugRecord]:
    return [*map(bug, shipped.bug_files())]


def bugs_in(architecture: str) -> list[BugReference]:
    """Return references to the bugs that are recorded for an architecture."""
    return [
        BugReference(name=each.name) for each in all_bugs() if architecture in each.architectures
    ]


def bugs_in_drafter(architecture: str | None) -> list[BugReference]:
    """Return references to the bugs that are recorded for a drafter architecture."""
    return [BugReference(name=each.name) for each in all_bugs() if architecture in each.drafters]


def _narrowed(reference: BugReference) -> BugRecord:
    """Return the referenced record, restricted to the reference's releases and rows."""
    record = bug(reference.name)
    rows = {"rows": reference.rows} if reference.rows else {}
    changes = {
        "affected": str(SpecifierSet(record.affected) & (reference.affected or "")),
        "symptoms": [symptom.changed(**rows) for symptom in record.symptoms],
    }
    return record.changed(**changes)


def bugs_of(case: Case) -> list[BugRecord]:
    """Return a case's inline bug records, followed by the shipped records that it names."""
    own = [case.upstream, *case.upstream.also] if case.upstream else []
    inline = [
        BugRecord(
            name=each.name or "",
            report=each.report,
            affected=each.affected,
            symptoms=[each.symptom],
        )
        for each in own
        if each.affected
    ]
    return [*inline, *map(_narrowed, case.bugs)]


def unsupported_features(release: str) -> list[str]:
    """Return the features that the release is recorded not to support, so that a case may skip."""
    recorded = tomllib.loads(shipped.SKIPS.read_text("utf-8"))
    return [feature for feature, releases in recorded.items() if is_among(release, releases)]


@functools.cache
def verdicts(release: str) -> dict[str, dict[str, str]]:
    """Return the recorded verdict of each case, architecture and drafter on a release.

    The three tables are empty if the release has no record.
    """
    path = shipped.VERDICTS / f"{release}.toml"
    recorded = tomllib.loads(path.read_text("utf-8")) if path.exists() else {}
    return {"cases": {}, "architectures": {}, "drafters": {}} | recorded
