"""Finds `vllm serve` flags and source fixes that avoid a bug, and confirms each with a rerun."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from ..cases import Case
from ..catalog import records, shipped
from ..formats.search_results import Failure
from ..identity import Signature, root_findings
from ..results import Finding, Result
from ..search.minimize import with_settings
from .runs import has_saved

_REMEDIES: dict[tuple[str, ...], dict[str, Any]] = {
    ("--no-async-scheduling",): {"async_scheduling": False},
    ("--no-enable-prefix-caching",): {"enable_prefix_caching": False},
    ("--enforce-eager",): {"enforce_eager": True},
    ("--no-enable-chunked-prefill",): {"enable_chunked_prefill": False},
    ("--max-num-seqs", "1"): {"max_num_seqs": 1},
    ("--no-swa-bounded-replay",): {"swa_bounded_replay": False},
}
# A flag can make one case pass just by changing batch sizes, while the bug remains. A flag is
# therefore tried only if the failing run triggered a condition that the flag removes.
_CONDITIONS_REMOVED = {
    "enable_prefix_caching": {"prefix-hit"},
    "enforce_eager": {"graph-replay", "padded-write"},
    "enable_chunked_prefill": {"chunked-prefill"},
    "max_num_seqs": {"late-arrival", "preemption"},
    "async_scheduling": {"repeated-token", "length-limit", "output-rows"},
    "swa_bounded_replay": {"past-windows"},
}


def settings_of(flags: list[str]) -> dict[str, Any]:
    """Convert workaround flags of `vllm serve`, such as --enforce-eager, to `vllm.LLM` arguments.

    Flags that are not in _REMEDIES are ignored.
    """
    chosen = (settings for words, settings in _REMEDIES.items() if words[0] in flags)
    return {name: value for settings in chosen for name, value in settings.items()}


class SideEffects:
    """Detects whether engine settings that avoid one bug would trigger another.

    `probes` are small test cases. Each is run with the settings and, if it does not pass, without
    them. Results are cached.
    """

    def __init__(self, probes: list[Case], run: Callable[[Case], Result]) -> None:
        self._probes, self._run = probes, run
        self._result = functools.cache(self._result_with)

    def _result_with(self, probe: int, settings: tuple[tuple[str, Any], ...]) -> Result:
        return self._run(with_settings(self._probes[probe], dict(settings)))

    def _harms(self, probe: int, settings: dict[str, Any]) -> bool:
        """Return True if the engine `settings` give the test case at index `probe` a new problem.

        The case is compared with a run of itself without the settings.
        """
        changed = self._result(probe, tuple(settings.items()))
        if changed.passed:
            return False
        before = self._result(probe, ())
        if not changed.failed:
            return changed.cause != before.cause
        failures = (Signature.of(finding, changed) for finding in root_findings(changed))
        return not all(failure.found_in(before) for failure in failures)

    def has(self, settings: dict[str, Any]) -> bool:
        """Return True if the engine settings cause a new problem in any of the small test cases."""
        return any(self._harms(probe, settings) for probe in range(len(self._probes)))


def _is_avoided(failure: Failure, rerun: Result) -> bool:
    """Return True if `rerun`, a run of the failure's case with other flags, lacks the failure.

    The case may trigger other bugs too, if the time for minimizing it ran out. Those have their own
    remedies, so they may remain. Beside a data race, any other race may remain.
    """

    def is_unrelated(other: Finding) -> bool:
        if failure.finding.is_race and other.is_race:
            return True
        return bool(other.bug and Signature.of(other, rerun).found_in(failure.result))

    if rerun.passed:
        return True
    has_served = rerun.failed and not rerun.engine_died
    is_gone = has_served and not failure.signature.found_in(rerun)
    return is_gone and all(map(is_unrelated, root_findings(rerun)))


def find_remedy(
    case: Case, failure: Failure, run: Callable[[Case], Result], side_effects: SideEffects
) -> list[str]:
    """Return a `vllm serve` flag, or else a pair of flags, with which `case` lacks the failure.

    The flags that the bug's record recommends are tried first. Flags that trigger another bug,
    according to `side_effects`, are rejected. Return an empty list if no flags work.
    """
    finding, conditions = failure.finding, failure.result.edges
    relevant = [
        flags
        for flags, settings in _REMEDIES.items()
        for name, value in settings.items()
        if case.engine.get(name) != value and _CONDITIONS_REMOVED[name].intersection(conditions)
    ]
    if finding.is_race and case.engine.get("async_scheduling") is not False:
        relevant = [*dict.fromkeys([("--no-async-scheduling",), *relevant])]
    if len(case.requests) > 1 and case.engine.get("max_num_seqs") != 1:
        relevant = [*dict.fromkeys([*relevant, ("--max-num-seqs", "1")])]
    recommended = records.bug(finding.bug).avoid if finding.bug else []
    relevant.sort(key=lambda flags: flags[0] not in recommended)
    for chosen in (*itertools.combinations(relevant, 1), *itertools.combinations(relevant, 2)):
        settings = {name: value for flags in chosen for name, value in _REMEDIES[flags].items()}
        rerun = run(with_settings(case, settings))
        if _is_avoided(failure, rerun) and not side_effects.has(settings):
            return [word for flags in chosen for word in flags]
    return []


def confirmed_fix(case: Case, failure: Failure, run: Callable[..., Result]) -> str | None:
    """Return the name of the patch that fixes the known bug behind the failure, or None.

    The case is run with the patch, and the name is returned only if that run saves its files and no
    longer shows this failure.
    """
    if not (fix := failure.finding.bug and records.bug(failure.finding.bug).fix):
        return None
    fixed = run(case, str(shipped.patch_files()[fix]))
    has_served = fixed.passed or (fixed.failed and has_saved(fixed))
    return fix if has_served and not failure.signature.found_in(fixed) else None
