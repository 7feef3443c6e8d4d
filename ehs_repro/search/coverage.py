"""Tracks which pairs of conditions a search has covered, so that it can favour new pairs."""

import itertools
from collections import Counter
from collections.abc import Iterable

from ..cases import SWITCHES, Case, Request
from ..results import Result

_CONDITION_OF = {
    "abort_step": "abort-running",
    "arrive_step": "late-arrival",
    "include_output_tokens": "output-rows",
    "n": "several-completions",
    "prompt_embeds": "prompt-embeds",
    "repeats": "repeated-block",
    "shares_prefix": "prefix-hit",
    "stop": "stop-string",
    "stream": "streamed",
    "with_previous": "several-prompts",
}
"""For each request option, the condition that the option is likely to cause."""


def _traits(case: Case) -> set[str]:
    """Return labels for a case's model and engine settings, to be paired with conditions."""
    named = (*SWITCHES, "kv_cache_dtype")
    traits = {f"{key}={case.engine.get(key)}" for key in named}
    return traits | {case.model, f"ranks={case.ranks}", f"server={case.uses_server}"}


def _pairs(conditions: Iterable[str]) -> Iterable[tuple[str, str]]:
    return itertools.combinations(sorted(conditions), 2)


class Coverage:
    """Counts the pairs of conditions and engine settings that have occurred together in a run."""

    def __init__(self) -> None:
        self._reached: Counter[tuple[str, str]] = Counter()

    def note(self, case: Case, result: Result) -> None:
        """Record the pairs that occurred in one run."""
        self._reached.update(_pairs(_traits(case).union(result.edges)))

    def novelty(self, case: Case, requests: list[Request]) -> float:
        """Of the pairs that these requests aim to cause, return the fraction not yet seen."""
        options = {key for request in requests for key in request.model_dump(exclude_defaults=True)}
        aimed = {_CONDITION_OF[key] for key in options & _CONDITION_OF.keys()}
        pairs = list(_pairs(_traits(case) | aimed))
        return sum(pair not in self._reached for pair in pairs) / len(pairs)
