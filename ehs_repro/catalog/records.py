"""Reads cases/records, which holds what is known about each vLLM release.

That is its bugs, the features that it does not support, and which cases and models pass on it.
"""

import functools
import tomllib
from typing import Any

from packaging.specifiers import SpecifierSet

from ..cases import BugRecord, BugReference, Case, is_among
from ..errors import InputError, did_you_mean
from . import shipped


@functools.cache
def bug(name: str) -> BugRecord:
    """Load the description of a known vLLM bug from cases/records/bugs/NAME.toml."""
    files = shipped.bug_files()
    if name not in files:
        raise InputError(
            f"The `bugs` list names {name!r}, but no such bug is recorded in cases/records/bugs."
            f"{did_you_mean(name, files)}"
        )
    return BugRecord.model_validate(tomllib.loads(files[name].read_text("utf-8")) | {"name": name})


@functools.cache
def all_bugs() -> list[BugRecord]:
    return [*map(bug, shipped.bug_files())]


def bugs_in(architecture: str) -> list[BugReference]:
    """Return references to the known vLLM bugs that list this model architecture as affected."""
    return [
        BugReference(name=each.name) for each in all_bugs() if architecture in each.architectures
    ]


def bugs_in_drafter(architecture: str | None) -> list[BugReference]:
    """Return references to the known vLLM bugs that list this drafter architecture as affected."""
    return [BugReference(name=each.name) for each in all_bugs() if architecture in each.drafters]


def _narrowed(reference: BugReference) -> BugRecord:
    """Load the known bug that an entry of a case's `bugs` list names, narrowed for that case.

    The bug's affected releases are intersected with the entry's. If the entry gives `rows`, each
    symptom requires exactly those saved rows to be wrong.
    """
    record = bug(reference.name)
    rows = {"rows": reference.rows} if reference.rows else {}
    return record.changed(
        affected=str(SpecifierSet(record.affected) & (reference.affected or "")),
        symptoms=[symptom.changed(**rows) for symptom in record.symptoms],
    )


def bugs_of(case: Case) -> list[BugRecord]:
    """Return the known bugs that a case triggers, on any vLLM release.

    Those that its `[upstream]` table describes come first, then those that its `bugs` list names.
    """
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
    """Return the features, such as "chunked-prefill", that this vLLM release is known to lack.

    They come from cases/records/skips.toml. A case that needs one is skipped on the release.
    """
    recorded = tomllib.loads(shipped.SKIPS.read_text("utf-8"))
    return [feature for feature, releases in recorded.items() if is_among(release, releases)]


@functools.cache
def verdicts(release: str) -> dict[str, dict[str, Any]]:
    """Return the results of an earlier run on this vLLM release, from cases/records/verdicts.

    The keys "cases", "architectures" and "drafters" each map names to an outcome, such as "pass".
    The key "final_states" maps architectures to the fields of their `FinalState`.
    They are empty if the release has no such file.
    """
    path = shipped.VERDICTS / f"{release}.toml"
    recorded = tomllib.loads(path.read_text("utf-8")) if path.exists() else {}
    return {"cases": {}, "architectures": {}, "drafters": {}, "final_states": {}} | recorded
