"""The results of `hunt`, `check` and `bisect`, in the form that the reports read."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ..cases import Case, Effect
from ..identity import Signature, is_left_by_an_abort
from ..policy import ResultWithExpectation, with_final_verdict
from ..results import Answer, Finding, Result, Verdict

Item = TypeVar("Item")


@dataclass(frozen=True)
class Boundary(Generic[Item]):
    """The outcome of a bisection: the two tested items between which the behaviour changes.

    `last_same` behaves like the first item of the list, and `first_different` does not.
    """

    last_same: Item
    first_different: Item
    untestable: list[Item]
    """The items between `last_same` and `first_different`, none of which could be tested.

    The behaviour may have changed at any of these items.
    """


@dataclass(frozen=True)
class Failure:
    """One problem that `hunt` or `check` found, with a case that reproduces it."""

    case: Case
    finding: Finding
    result: Result
    confirmed: bool
    """Whether the case failed in the same way when it was replayed in a new process."""
    found_after: float
    """Seconds from the start of the search until the failure first occurred."""
    unjudged_replay: Result | None = None
    """The result of the replay, if the replay neither passed nor failed."""

    @property
    def signature(self) -> Signature:
        return Signature.of(self.finding, self.result)

    @property
    def effect(self) -> Effect:
        """How the failure harms a user: corrupt data, an orphan file, a dead engine or bad drafts.

        Damage to an aborted request's file counts only as an orphan file ("leaves-debris"). In a
        case with a drafter, a race that left the output correct when its accesses were swapped
        counts only as bad drafts.
        """
        effect = self.finding.traits.effect
        if self.case.drafts and self.finding.other_order == "harmless":
            return "spoils-drafts"
        is_orphan_file = effect == "corrupts-data" and is_left_by_an_abort(
            self.finding, self.result
        )
        return "leaves-debris" if is_orphan_file else effect


@dataclass
class SearchStatistics:
    """The running statistics of a search, and the distinct failures that it has found."""

    engines: int = 0
    workloads: int = 0
    passed: int = 0
    failed: int = 0
    seconds: float = 0.0
    conditions: Counter[str] = field(default_factory=Counter)
    """For each named situation, such as a preemption, the number of workloads that triggered it."""
    failures: list[Failure] = field(default_factory=list)
    others: list[ResultWithExpectation] = field(default_factory=list)
    """The results of the engines and workloads that were skipped, or that ended in an error."""

    def reasons(self, verdict: Verdict) -> Counter[str]:
        """Count how often each reason occurs among the results with `verdict`: skip or error."""
        results = (
            result for result in map(with_final_verdict, self.others) if result.verdict == verdict
        )
        return Counter(result.reason for result in results)


@dataclass(frozen=True)
class Reported:
    """A failure that has been saved as a case file, with what the reports say about it."""

    failure: Failure
    path: Path
    """The saved case file."""
    replay: str
    """The shell command that runs the saved case."""
    matches: str | None
    """The name of a bundled case that reproduces the same known vLLM bug, if there is one."""
    is_ignored: bool = False
    """Set by `check`: the user accepted this bug with --ignore."""
    is_warning: bool = False
    """Set by `check`: the damage is only in the file of an aborted request."""
    avoid: list[str] | None = None
    """Set by `check`: `vllm serve` flags with which a rerun did not fail. Empty if none work."""
    fix: str | None = None
    """Set by `check`: the name of a patch with which a rerun did not fail."""


@dataclass(frozen=True)
class Advice:
    """What `check` recommends for an unsafe server configuration."""

    serve: str
    """The user's `vllm serve` command, with the recommended flags added."""
    fix: str | None
    """The `ehs-repro fix` command to run first, if any fix is needed."""
    is_confirmed: bool
    """Whether a run with the flags and the fixes found no failure."""
    remaining: list[str]
    """The bug names, or the messages, of the failures that remain with the flags and fixes."""


@dataclass(frozen=True)
class ChangedArgument:
    """A `vllm serve` argument or a variable that `check` did not use as the user wrote it."""

    argument: str
    yours: str
    tested: str
    reason: str

    @property
    def sentence(self) -> str:
        return f"{self.argument} was changed from {self.yours} to {self.tested}. {self.reason}."


@dataclass(frozen=True)
class ClientLimit:
    """A known bug that the server has whatever its flags, and how a client stays clear of it."""

    bug: str
    avoid: str
    summary: str


@dataclass
class DrafterInputs:
    """The outcome of `check --drafter`. All ids are vLLM's, in which 0 is the embedding."""

    config: str
    config_ids: list[int] | None
    """The layer ids that the drafter's config names, if any."""
    saved_ids: list[int]
    matches: bool | None = None
    """Whether the drafter is fed what the server saves, or None if that could not be compared."""
    reason: str = ""
    fed_ids: list[int] | None = None
    corrected_serve: str | None = None
    """The user's command with the layer ids that the drafter is fed."""
    corrected_config: str | None = None
    """The JSON entries with which the drafter is fed what the server saves."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_reordered(self) -> bool:
        """Whether the drafter is fed the layers that its config names, but in another order."""
        named = self.config_ids
        return bool(named and named != self.fed_ids == sorted(named))


@dataclass
class Checked:
    """The outcome of `check`: its answer, what it did and did not test, and what it recommends.

    The fields become keys of the JSON report, in addition to the keys that `hunt` also writes.
    """

    answer: Answer = "not-tested"
    why: str = ""
    changes: list[str] = field(default_factory=list)
    """Sentences that say how the tested configuration differs from the user's."""
    warnings: list[str] = field(default_factory=list)
    """Sentences about arguments that work, but that the user probably did not intend."""
    changed_arguments: list[ChangedArgument] = field(default_factory=list)
    clients_must_avoid: list[ClientLimit] = field(default_factory=list)
    not_exercised: list[str] = field(default_factory=list)
    """The parts of the user's configuration that were not tested."""
    without_effect: list[str] = field(default_factory=list)
    """The user's flags that were left out because they have no effect on the test."""
    ignored_by_vllm: list[str] = field(default_factory=list)
    """The user's settings that vLLM itself silently ignores."""
    parallelism: dict[str, object] = field(default_factory=dict)
    deployed: bool = False
    """Whether at least one workload was sent to a real `vllm serve` process."""
    architecture: str | None = None
    model_not_tested: str | None = None
    """Why the user's model architecture was not tested, if it was not."""
    card: str | None = None
    attention_backend: str | None = None
    compiler_passes: list[str] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    reference: str | None = None
    """What computed the expected hidden states: "transformers" or "vllm"."""
    quantization: str | None = None
    oracles: dict[str, str] = field(default_factory=dict)
    """For a drafter: "right" or "wrong" for each check that applied. See `results.DraftOracle`."""
    columns: list[str] = field(default_factory=list)
    """For each saved column, sentences that say what it holds."""
    final_state: dict[str, object] | None = None
    """The fields of the model's `FinalState`, if it was measured."""
    drafter: DrafterInputs | None = None
    advice: Advice | None = None
