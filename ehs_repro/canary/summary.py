"""What `canary` says beside its results."""

from dataclasses import dataclass, field


@dataclass
class Watched:
    """The keys that it adds to the JSON."""

    url: str
    release: str | None = None
    model: str | None = None
    rounds: int = 0
    restarts: int = 0
    last_good_round: str | None = None
    """When it began."""
    requests: int = 0
    tokens: int = 0
    noise: list[float] = field(default_factory=list)
    """By column."""
    left_out: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)
    suspect_since: str | None = None
    """After a failure in repeated rounds: the start of the time that was not shown to be clean."""
    is_intermittent: bool | None = None
    """After such a failure: whether a repeat of its scenario passed."""
    server_changes: list[dict[str, str]] = field(default_factory=list)
    """For each time that the server came back as another model: `time` and `change`."""
    files_compared: int = 0
    smallest_detectable_fault_rate: float | None = None
    """The share of corrupt files at which a run of this size sees one, 19 times in 20."""
