"""The schema of the files that describe known vLLM bugs, and of a case's references to them."""

from typing import Annotated, Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version
from pydantic import AfterValidator, model_validator

from ..outcomes import Effect
from ..results import Card, Condition, Detail, Kind, WriteCause
from .tables import Table


def _is_specifier(releases: str) -> str:
    if not SpecifierSet(releases):
        raise ValueError("is empty; give a range such as '>=0.22,<0.24'")
    return releases


def is_among(release: str, releases: str) -> bool:
    """Return whether a release is in a PEP 440 range, ignoring suffixes such as `.dev7`."""
    return SpecifierSet(releases).contains(Version(release).base_version)


Releases = Annotated[str, AfterValidator(_is_specifier)]


class Symptom(Table):
    """A pattern that identifies a known bug from a `Finding`, a fault that was seen in a run.

    The finding must match every key that is set.
    """

    kind: list[Kind] = []
    cause: WriteCause | None = None
    detail: Detail | None = None
    error: str | None = None
    function: str | None = None
    misread: str | None = None
    source: str = ""
    """A prefix of the finding's `source`, the file and line that wrote the data or raised."""
    earlier_source: str = ""
    """For a data race: a prefix of the file and line of the earlier access."""
    rows: list[int] | None = None
    conditions: list[Condition] = []
    """Events, such as "prefix-hit", that must all have occurred for the finding's request."""
    models: list[str] = []
    drafters: list[str] = []
    """The names of vLLM's drafter classes, one of which the run must have used."""
    backend: str | None = None
    """A name that the result's `backends` list must hold, such as the class of an MoE kernel."""
    message: str = ""
    """A substring of the finding's message. Prefer other keys, because messages get reworded."""


class InlineRecord(Table):
    """A bug that is described inside a case file rather than in cases/records/bugs."""

    name: str | None = None
    report: str | None = None
    affected: Releases | None = None
    symptom: Symptom = Symptom()


class Upstream(InlineRecord):
    """A case file's `[upstream]` table, which describes the vLLM bug that the case reproduces."""

    also: list[InlineRecord] = []
    """Other bugs that the case triggers on other releases."""


class BugReference(Table):
    """An entry of a case's `bugs` list: the name of a known bug in cases/records/bugs.

    `affected` limits the vLLM releases on which this case shows the bug, and `rows` gives the saved
    rows that must be wrong.
    """

    name: str
    affected: Releases | None = None
    rows: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_a_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class BugRecord(Table):
    """A known vLLM bug. The shipped records are the files in cases/records/bugs."""

    name: str = ""
    """The record's file name, without `.toml`."""
    summary: str = ""
    report: str | None = None
    """The URL of the bug's public issue or pull request."""
    affected: Releases
    effect: Effect = "corrupts-data"
    cause: str = ""
    """An explanation of why the bug occurs."""
    architectures: list[str] = []
    """The architectures that have the bug. `ehs-repro models` is expected to find it in each."""
    cards: list[Card] = []
    """The GPU models on which the bug occurs. If empty, it occurs on all of them."""
    drafters: list[str] = []
    """The drafters that have the bug. `ehs-repro models --drafters` is expected to find it in each.
    """
    needs_no_extraction: bool = False
    """Whether the bug breaks the model itself, so that it shows in a run without extraction too."""
    avoid: list[str] = []
    """Flags of `vllm serve` that avoid the bug."""
    client_must_avoid: str = ""
    """For a bug that depends on the request and not on the server's flags: what triggers it."""
    fix: str | None = None
    """The name of a shipped fix or patch that makes the bug's cases pass."""
    redesign: str = ""
    """For a bug that no small fix can remove: what would have to change in vLLM."""
    withdrawn: str = ""
    """Why this turned out not to be a bug. The record then affects no release, but cases may still
    name it.
    """
    related: dict[str, str] = {}
    """Maps the URL of each related issue or pull request to text that says how it is related.

    Bug reports print the URL followed by that text, as one sentence.
    """
    symptoms: list[Symptom]

    def affects(self, release: str) -> bool:
        return not self.withdrawn and is_among(release, self.affected)
