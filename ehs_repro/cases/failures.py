"""Recorded failures: in a case, and in the records of bugs."""

from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, model_validator

from ..outcomes import Effect
from ..results import Condition, Detail, Kind, WriteCause
from .tables import Table


def _is_specifier(releases: str) -> str:
    if not SpecifierSet(releases):
        raise ValueError("is empty; give a range such as '>=0.22,<0.24'")
    return releases


def is_among(release: str, releases: str) -> bool:
    return SpecifierSet(releases).contains(Version(release).base_version)


Releases = Annotated[str, AfterValidator(_is_specifier)]


class Symptom(Table):
    """What a recorded bug's findings look like. Every key that is given has to match."""

    kind: list[Kind] = []
    cause: WriteCause | None = None
    detail: Detail | None = None
    error: str | None = None
    function: str | None = None
    misread: str | None = None
    source: str = ""
    earlier_source: str = ""
    """Each is the start of the path of the file."""
    rows: list[int] | None = None
    conditions: list[Condition] = []
    """All of which the finding's request has met."""
    models: list[str] = []
    drafters: list[str] = []
    """By vLLM's class."""
    message: str = ""
    """A part of the sentence, which a later harness may word differently."""


class InlineRecord(Table):
    """A bug that a case file records for itself."""

    name: str | None = None
    report: str | None = None
    affected: Releases | None = None
    symptom: Symptom = Symptom()


class Upstream(InlineRecord):
    also: list[InlineRecord] = []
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
    """A known bug. Those that ship are the files in cases/records/bugs."""

    name: str = ""
    """Its file's stem."""
    summary: str = ""
    report: str | None = None
    affected: Releases
    effect: Effect = "corrupts-data"
    cause: str = ""
    architectures: list[str] = []
    """Those that have it, in each of which `models` finds it."""
    drafters: list[str] = []
    """The same, for `models --drafters`."""
    avoid: list[str] = []
    """Flags of `vllm serve` under which its cases pass."""
    fix: str | None = None
    """A shipped patch under which its cases pass."""
    redesign: str = ""
    """Why it has no fix."""
    withdrawn: str = ""
    """Why it turned out to be no bug. It then affects no release, and its name stays valid."""
    related: dict[str, str] = {}
    """Public threads about its relatives, each with how it is related."""
    symptoms: list[Symptom]

    def affects(self, release: str) -> bool:
        return not self.withdrawn and is_among(release, self.affected)
