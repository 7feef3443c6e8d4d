"""Tracks which combinations of events and engine settings the random search has tested.

An event is something that happens in a run, such as a preemption or a prefix cache hit. The search
favours requests that may bring two events, or an event and a setting, together for the first time.
"""

import itertools
from collections import Counter
from collections.abc import Iterable

from ..cases import SWITCHES, Case, Request
from ..results import Result

_CONDITION_OF = {
    "abort_step": "abort-running",
    "adapter": "lora",
    "arrive_step": "late-arrival",
    "cache_salt": "cache-salt",
    "id_positions": "mixed-prompt",
    "image": "image",
    "include_output_tokens": "output-rows",
    "n": "several-completions",
    "prompt_embeds": "prompt-embeds",
    "repeats": "repeated-block",
    "sampling": "sampling-changed-output",
    "shares_prefix": "prefix-hit",
    "stop": "stop-string",
    "stream": "streamed",
    "with_previous": "several-prompts",
}
"""For each request option, the event (a key of CONDITIONS) that the option is likely to cause."""


def _traits(case: Case) -> set[str]:
    """Return strings such as "enforce_eager=True" for a case's model and main engine settings.

    The search counts these strings together with the events of a run, such as a preemption, to find
    combinations that it has not yet tested.
    """
    named = (*SWITCHES, "kv_cache_dtype")
    traits = {f"{key}={case.engine.get(key)}" for key in named}
    return traits | {case.model, f"ranks={case.ranks}", f"server={case.uses_server}"}


def _pairs(conditions: Iterable[str]) -> Iterable[tuple[str, str]]:
    return itertools.combinations(sorted(conditions), 2)


class Coverage:
    """Counts the runs in which each pair of items, events or engine settings, occurred together.

    An event is something like a preemption or a prefix cache hit. A pair may be two events, two
    settings, or one of each.
    """

    def __init__(self) -> None:
        self._reached: Counter[tuple[str, str]] = Counter()

    def note(self, case: Case, result: Result) -> None:
        """Record which pairs of engine settings and events, such as a preemption, this run had."""
        self._reached.update(_pairs(_traits(case).union(result.edges)))

    def novelty(self, case: Case, requests: list[Request]) -> float:
        """Return a score from 0 to 1 for how much new behaviour these requests are likely to test.

        Request options predict events: a shared prefix predicts a prefix cache hit, for example.
        The score is the fraction of pairs, among those events and the case's settings, that no run
        has had yet.
        """
        options = {key for request in requests for key in request.model_dump(exclude_defaults=True)}
        aimed = {_CONDITION_OF[key] for key in options & _CONDITION_OF.keys()}
        pairs = list(_pairs(_traits(case) | aimed))
        return sum(pair not in self._reached for pair in pairs) / len(pairs)
