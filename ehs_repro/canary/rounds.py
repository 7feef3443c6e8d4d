"""One server, from the first contact on: its noise, and a round of scenarios."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

from ..catalog import records
from ..errors import InputError, NoVerdictError
from ..policy import outcome
from ..results import Result
from .attempt import Link, NotApplicableError, Trial
from .baseline import BASELINE, Baseline
from .columns import COLUMNS, check_columns
from .naming import with_records
from .prose import Prose
from .scenarios import SCENARIOS, Scenario
from .server import RefusedError, Server
from .storage import Storage
from .verdicts import judge_scenario

_LEAST_LOAD, _RESERVED_TOKENS = 49_000, 96
_TRIES_TO_RECUR = 3
_SHORTEST = 24


@dataclass(frozen=True)
class Choices:
    model: str | None
    weights: str | None
    layers: list[int] | None
    max_tokens: int
    is_risky: bool
    scenarios: list[str]


class Canary:
    def __init__(self, server: Server, storage: Storage, choices: Choices) -> None:
        self._choices = choices
        self.facts = facts = server.describe(choices.model)
        if (longest := min(choices.max_tokens, facts.limit - 1)) < _SHORTEST:
            raise InputError(f"Prompts may have {longest} tokens, and {_SHORTEST} are needed.")

        def tokenize(text: str, is_whole: bool) -> list[int]:
            return server.tokenize(facts.model, prompt=text, add_special_tokens=is_whole)

        self.link = Link(server, storage, facts, Prose(tokenize, Random()), longest)
        self.running = BASELINE
        """The name of the scenario that was started last."""
        self._rounds = 0
        self._sent_before_the_round = 0
        self.baseline = Baseline(functools.partial(self._new_trial, is_light=True))

    def _new_trial(self, is_light: bool, spare_tokens: int = 0) -> Trial:
        """A round stays on one replica, or its requests would not meet."""
        count = self.facts.replicas or 1
        return Trial(self.link, self._rounds % count if count > 1 else None, is_light, spare_tokens)

    def _require_no_risk(self, scenario: Scenario) -> None:
        release = self.facts.release
        for bug in map(records.bug, () if self._choices.is_risky else scenario.risks):
            if release is None or bug.affects(release):
                raise NotApplicableError(
                    f"It may kill the engine of vLLM {release or 'of an unknown release'} "
                    f"({bug.name}); --risky sends it."
                )

    def _scenario(self, scenario: Scenario, is_light: bool) -> list[Result]:
        self._require_no_risk(scenario)
        load = max(_LEAST_LOAD, 3 * self._choices.max_tokens - _RESERVED_TOKENS)
        spare = load - (self.link.tokens_sent - self._sent_before_the_round)

        def play() -> Trial:
            scenario.play(trial := self._new_trial(is_light, spare))
            return trial

        try:
            return [judge_scenario(scenario.name, play, self.baseline.noise, scenario.is_long)]
        except RefusedError as error:
            kind = NotApplicableError if scenario.is_optional else NoVerdictError
            raise kind(str(error)) from None

    def _columns(self) -> list[Result]:
        if not self._choices.weights:
            raise NotApplicableError(
                "With no --weights, every column is checked only against itself."
            )
        return check_columns(self._new_trial(True), self._choices.weights, self._choices.layers)

    def _results(self, name: str, run: Callable[[], list[Result]]) -> list[Result]:
        started = time.monotonic()
        try:
            results = [with_records(result, self.facts.release) for result in run()]
        except NotApplicableError as error:
            results = [Result(case=name, **outcome("not-applicable", str(error)))]
        except NoVerdictError as error:
            results = [Result(case=name, **outcome("no-evidence", str(error)))]
        results[0].seconds = round(time.monotonic() - started, 2)
        return results

    def run_round(self, is_light: bool) -> Iterator[Result]:
        """Run each selected scenario once. Raise GoneError if the server goes away."""
        yield from self.baseline.take_failures()
        if self._rounds == 0 and COLUMNS in self._choices.scenarios:
            self.running = COLUMNS
            yield from self._results(COLUMNS, self._columns)
        for each in SCENARIOS:
            if each.name in self._choices.scenarios:
                self.running = each.name
                run = functools.partial(self._scenario, each, is_light)
                yield from self._results(each.name, run)
        self._rounds += 1
        self._sent_before_the_round = self.link.tokens_sent

    def fails_every_time(self, name: str) -> bool:
        """Repeat a scenario that has failed, to tell a lasting fault from a rare one."""
        runs = [functools.partial(self._scenario, s, True) for s in SCENARIOS if s.name == name]
        results = (self._results(name, run)[0] for run in runs * _TRIES_TO_RECUR)
        return bool(runs) and all(result.failed for result in results)
