"""Recorded failures: in a case, and in the records of bugs."""

from typing import Annotated, Any, Literal

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, model_validator

from ..results import Finding, Kind, WriteCause
from .tables import Table


def _is_specifier(releases: str) -> str:
    if not SpecifierSet(releases):
        raise ValueError("is empty; give a range such as '>=0.22,<0.24'")
    return releases


def is_among(release: str, releases: str) -> bool:
    return SpecifierSet(releases).contains(Version(release).base_version)


Releases = Annotated[str, AfterValidator(_is_specifier)]
Effect = Literal["corrupts-data", "leaves-debris", "kills-engine"]


class Symptom(Table):
    """What a recorded failure looks like. Every key that is given has to match."""

    kind: list[Kind] = []
    cause: WriteCause | None = None
    message: str = ""
    rows: list[int] | None = None

    def matches(self, finding: Finding) -> bool:
        return (
            (not self.kind or finding.kind in self.kind)
            and self.cause in (None, finding.cause)
            and self.message in finding.message
            and self.rows in (None, finding.rows)
        )


class KnownFailure(Table):
    name: str | None = None
    """That of its record, if it has one."""
    report: str | None = None
    affected: Releases | None = None
    symptom: Symptom = Symptom()

    def affects(self, release: str) -> bool:
        return self.affected is not None and is_among(release, self.affected)


class Upstream(KnownFailure):
    also: list[KnownFailure] = []
    """Other bugs that the case runs into on other releases."""


class BugReference(Table):
    """A recorded bug that the case meets on only some of its releases, or in a narrower way."""

    name: str
    affected: Releases | None = None
    rows: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class BugRecord(Table):
    """A file in cases/records/bugs."""

    summary: str
    report: str | None = None
    affected: Releases
    effect: Effect
    cause: str
    architectures: list[str] = []
    """Those that `models` finds it in."""
    fix: str | None = None
    """A shipped patch under which its cases pass."""
    symptoms: list[Symptom]
