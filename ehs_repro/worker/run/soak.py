"""Serves a case's requests round after round on one engine, and looks for what grows."""

import functools
import gc
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ...identity import Signature, root_findings
from ...policy import outcome
from ...results import Finding, Result
from ..compat import resource_counters
from ..compat.resource_counters import Gauge, Reading
from ..judge.leaks import growing, leaks

_READINGS = 4
_TRACED_READINGS = 3


class _CutShortError(Exception):
    """The engine can serve no more, or a round has no verdict."""


@dataclass
class _Soak:
    play: Callable[[], Result]
    requests: int
    served: int = 0
    result: Result | None = None
    """Of the first round that failed, or else of the latest."""
    found: dict[Signature, Finding] = field(default_factory=dict)

    def round(self) -> None:
        result = self.play()
        if not (self.result and self.result.cause):
            self.result = result
        for finding in root_findings(result):
            message = f"After {self.served:,} earlier requests: {finding.message}"
            dated = finding.changed(message=message)
            self.found.setdefault(Signature.of(finding, result), dated)
        if result.engine_died or not result.has_verdict:
            raise _CutShortError
        self.served += self.requests

    def growth(
        self, rounds: int, readings: int, read: Callable[[], Reading]
    ) -> tuple[dict[Gauge, int], int]:
        """What kept growing, and over how many requests."""
        read_after = [rounds * part // readings for part in range(1, readings + 1)]
        taken = []
        for number in range(1, rounds + 1):
            self.round()
            if number in read_after:
                taken.append(read())
        return growing(taken), (rounds - read_after[0]) * self.requests

    def leaks(self, engine: Any, rounds: int) -> list[Finding]:
        grown, requests = self.growth(
            rounds, _READINGS, functools.partial(resource_counters.read, engine)
        )
        if (found := leaks(grown, requests)) or not grown:
            return found
        tracemalloc.start()  # Only now, as it makes a round several times slower.
        try:
            read = functools.partial(resource_counters.read_traced_memory, engine)
            return leaks(*self.growth(_TRACED_READINGS, _TRACED_READINGS, read))
        finally:
            tracemalloc.stop()


def soak(engine: Any, play: Callable[[], Result], rounds: int, requests: int) -> Result:
    """One round's result, with each different finding of any round, and the leaks."""
    gc.freeze()  # What the engine was built with is then left out of every walk of the heap.
    run = _Soak(play, requests)
    try:
        leaked = run.leaks(engine, rounds)
    except _CutShortError:
        leaked = []
    result = run.result
    assert result
    result.notes.append(f"One engine served {run.served:,} requests.")
    if not (findings := [*run.found.values(), *leaked]):
        return result
    fields = outcome("vllm", findings[0].message) | {"max_abs_diff": result.max_abs_diff or None}
    return result.changed(**fields | {"findings": findings})
