"""The run-level summary that `canary` reports in addition to each scenario's result."""

from dataclasses import dataclass, field


@dataclass
class CanarySummary:
    """The summary of a `canary` run. Each field is a top-level key of the JSON report."""

    url: str
    release: str | None = None
    model: str | None = None
    rounds: int = 0
    restarts: int = 0
    last_good_round: str | None = None
    """The UTC start time of the last pass over the scenarios before any failure or error."""
    requests: int = 0
    tokens: int = 0
    noise: list[float] = field(default_factory=list)
    """For each saved layer, the typical relative error between rows that should be equal."""
    left_out: list[str] = field(default_factory=list)
    """The scenarios and situations that the run did not test."""
    left_behind: list[str] = field(default_factory=list)
    """Paths and globs of test files that the user has to remove."""
    suspect_since: str | None = None
    """After a failure under --every or --rounds, the UTC time from which files may be corrupt."""
    is_intermittent: bool | None = None
    """After a failure under --every or --rounds, whether the scenario passed in some repeat."""
    server_changes: list[dict[str, str]] = field(default_factory=list)
    """An entry with the keys `time` and `change` for each change of the server's model or release.
    """
    files_compared: int = 0
    smallest_detectable_fault_rate: float | None = None
    """The lowest fraction of corrupt files that a run of this size detects with 95% probability."""
