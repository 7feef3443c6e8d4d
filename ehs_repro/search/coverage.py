"""Which pairs of conditions a hunt has reached, so that it can lean toward the others."""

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


def _traits(case: Case) -> set[str]:
    named = (*SWITCHES, "kv_cache_dtype")
    traits = {f"{key}={case.engine.get(key)}" for key in named}
    return traits | {case.model, f"ranks={case.ranks}", f"server={case.uses_server}"}


def _pairs(conditions: Iterable[str]) -> Iterable[tuple[str, str]]:
    return itertools.combinations(sorted(conditions), 2)


class Coverage:
    def __init__(self) -> None:
        self._reached: Counter[tuple[str, str]] = Counter()

    def note(self, case: Case, result: Result) -> None:
        self._reached.update(_pairs(_traits(case).union(result.edges)))

    def novelty(self, case: Case, requests: list[Request]) -> float:
        """The share of the pairs that these aim at which have not been reached."""
        options = {key for request in requests for key in request.model_dump(exclude_defaults=True)}
        aimed = {_CONDITION_OF[key] for key in options & _CONDITION_OF.keys()}
        pairs = list(_pairs(_traits(case) | aimed))
        return sum(pair not in self._reached for pair in pairs) / len(pairs)
