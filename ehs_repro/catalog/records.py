"""What is known of vLLM's releases: their bugs, and the features that they lack."""

import functools
import tomllib

from packaging.specifiers import SpecifierSet

from ..cases import BugRecord, BugReference, Case, KnownFailure, Upstream, is_among
from ..errors import InputError, did_you_mean
from . import shipped


@functools.cache
def bug(name: str) -> BugRecord:
    files = shipped.bug_files()
    if name not in files:
        raise InputError(f"bugs holds {name!r}, which is not recorded.{did_you_mean(name, files)}")
    return BugRecord.model_validate(tomllib.loads(files[name].read_text("utf-8")))


def bugs_in(architecture: str) -> list[BugReference]:
    names = [name for name in shipped.bug_files() if architecture in bug(name).architectures]
    return [BugReference(name=name) for name in names]


def _failures(reference: BugReference) -> list[KnownFailure]:
    record = bug(reference.name)
    affected = str(SpecifierSet(record.affected) & (reference.affected or ""))
    narrower = {"rows": reference.rows} if reference.rows else {}
    return [
        KnownFailure(
            name=reference.name,
            report=record.report,
            affected=affected,
            symptom=symptom.model_copy(update=narrower),
        )
        for symptom in record.symptoms
    ]


def with_recorded_bugs(case: Case) -> Case:
    """The bugs that it names, written out under `upstream`."""
    failures = [failure for reference in case.bugs for failure in _failures(reference)]
    if not failures:
        return case
    first = case.upstream or Upstream(**dict(failures.pop(0)))
    upstream = first.model_copy(update={"also": first.also + failures})
    return case.model_copy(update={"upstream": upstream})


def lacking_features(release: str) -> list[str]:
    recorded = tomllib.loads(shipped.SKIPS.read_text("utf-8"))
    return [feature for feature, releases in recorded.items() if is_among(release, releases)]
