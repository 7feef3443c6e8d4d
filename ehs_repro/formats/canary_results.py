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
