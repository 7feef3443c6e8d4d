"""Runs a soak: repeats a case's requests on one engine, and checks for resource leaks."""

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
from ..compat.resource_counters import Reading, ResourceCounter
from ..judge.leaks import growing_counters, leaks

_READINGS = 4
_TRACED_READINGS = 3


class _CutShortError(Exception):
    """Stops a soak's repeated runs, because the engine died or a run ended without a verdict."""


@dataclass
class _Soak:
    """The state of a run that repeats the same requests many times on one engine.

    `requests` is the number of requests in one repetition, and `served` is the total so far.
    """

    run_once: Callable[[], Result]
    requests: int
    served: int = 0
    result: Result | None = None
    """The result of the first repetition that did not pass, or else of the latest one."""
    found: dict[Signature, Finding] = field(default_factory=dict)

    def repeat_once(self) -> None:
        """Run the requests once, and keep any finding that has not been seen before.

        Raise _CutShortError if the engine died or the run ended in an error.
        """
        result = self.run_once()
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
        self, repetitions: int, readings: int, read: Callable[[], Reading]
    ) -> tuple[dict[ResourceCounter, int], int]:
        """Run the requests `repetitions` times, and measure how resource use grows.

        `read` is called `readings` times, evenly spaced over the repetitions. Return how much each
        steadily growing counter grew, and the number of requests served between the first and last
        readings.
        """
        read_after = [repetitions * part // readings for part in range(1, readings + 1)]
        taken = []
        for number in range(1, repetitions + 1):
            self.repeat_once()
            if number in read_after:
                taken.append(read())
        return growing_counters(taken), (repetitions - read_after[0]) * self.requests

    def leaks(self, engine: Any, repetitions: int) -> list[Finding]:
        """Run the repetitions, and return a finding for each resource that grew steadily.

        If only Python's object count or the resident memory grew, ehs-repro itself may be the
        cause. Three more repetitions then run under tracemalloc, to see whether the code under test
        allocated the memory.
        """
        grown, requests = self.growth(
            repetitions, _READINGS, functools.partial(resource_counters.read, engine)
        )
        if (found := leaks(grown, requests)) or not grown:
            return found
        # Tracing starts this late because it makes a repetition several times slower.
        tracemalloc.start()
        try:
            read = functools.partial(resource_counters.read_traced_memory, engine)
            return leaks(*self.growth(_TRACED_READINGS, _TRACED_READINGS, read))
        finally:
            tracemalloc.stop()


def soak(engine: Any, run_once: Callable[[], Result], repetitions: int, requests: int) -> Result:
    """Call `run_once` repeatedly, and return one result with all distinct findings and leaks.

    `requests` is the number of requests that one call sends. The repetitions stop early if the
    engine dies or a call ends in an error.
    """
    gc.freeze()  # Exclude the objects created while building the engine from later heap scans.
    run = _Soak(run_once, requests)
    try:
        leaked = run.leaks(engine, repetitions)
    except _CutShortError:
        leaked = []
    result = run.result
    assert result
    result.notes.append(f"One engine served {run.served:,} requests.")
    if not (findings := [*run.found.values(), *leaked]):
        return result
    fields = outcome("vllm", findings[0].message) | {"max_abs_diff": result.max_abs_diff or None}
    return result.changed(**fields | {"findings": findings})
