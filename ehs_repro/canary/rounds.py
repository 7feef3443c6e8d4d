"""Runs a round, which is one pass over the selected scenarios, against one server process."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..catalog import records
from ..errors import InputError, NoVerdictError
from ..policy import outcome
from ..results import Result
from .attempt import Attempt, Connection, NotApplicableError
from .baseline import BASELINE, Baseline
from .columns import COLUMNS, check_columns
from .naming import with_bug_advice
from .prompts import PromptGenerator
from .scenarios import SCENARIOS, Scenario
from .server import RefusedError, Server
from .storage import Storage
from .verdicts import judge_scenario

_MIN_TOKEN_BUDGET, _RESERVED_TOKENS = 49_000, 96
_REPEATS_AFTER_FAILURE = 3
_MIN_PROMPT_LEN = 24


@dataclass(frozen=True)
class Settings:
    """The validated command-line options that decide which requests `canary` sends."""

    model: str | None
    weights: str | None
    layers: list[int] | None
    max_tokens: int
    is_risky: bool
    scenarios: list[str]


class Canary:
    """Runs the selected test scenarios against one server process.

    A restart of the server needs a new instance.
    """

    def __init__(self, server: Server, storage: Storage, settings: Settings) -> None:
        self._settings = settings
        self.info = info = server.describe(settings.model)
        if (max_prompt_len := min(settings.max_tokens, info.max_model_len - 1)) < _MIN_PROMPT_LEN:
            raise InputError(
                f"canary needs prompts of {_MIN_PROMPT_LEN} tokens, but --max-tokens and the "
                f"server's --max-model-len allow only {max_prompt_len}."
            )

        def tokenize(text: str, add_special_tokens: bool) -> list[int]:
            return server.tokenize(info.model, prompt=text, add_special_tokens=add_special_tokens)

        self.connection = Connection(
            server, storage, info, PromptGenerator(tokenize), max_prompt_len
        )
        self.running = BASELINE
        """The name of the scenario that was started last."""
        self._rounds = 0
        self._sent_before_the_round = 0
        self.baseline = Baseline(functools.partial(self._new_attempt, is_light=True))

    def _new_attempt(self, is_light: bool, spare_tokens: int = 0) -> Attempt:
        """Return the object through which one run of a scenario sends its requests.

        `is_light` selects a reduced load, and `spare_tokens` is the remaining token budget. All
        requests go to one data-parallel replica, which changes with each pass over the scenarios,
        because requests on different replicas would never share a batch or a prefix cache.
        """
        count = self.info.replicas or 1
        return Attempt(
            self.connection, self._rounds % count if count > 1 else None, is_light, spare_tokens
        )

    def _require_no_risk(self, scenario: Scenario) -> None:
        """Raise NotApplicableError if the scenario may trigger a known crash of this vLLM release.

        The scenario is then skipped. An unknown release is assumed to have every known crash. With
        --risky, nothing is raised.
        """
        release = self.info.release
        for bug in map(records.bug, () if self._settings.is_risky else scenario.fatal_bugs):
            if release is None or bug.affects(release):
                raise NotApplicableError(
                    f"This scenario may crash vLLM {release or 'of an unknown release'} through "
                    f"the bug {bug.name}. Pass --risky to run it anyway."
                )

    def _scenario(self, scenario: Scenario, is_light: bool) -> list[Result]:
        """Run a scenario within the remaining token budget, and return a list with its one result.

        `is_light` selects a reduced load. If the server rejects a request, raise NotApplicableError
        for an optional scenario, and NoVerdictError for any other.
        """
        self._require_no_risk(scenario)
        budget = max(_MIN_TOKEN_BUDGET, 3 * self._settings.max_tokens - _RESERVED_TOKENS)
        spare = budget - (self.connection.tokens_sent - self._sent_before_the_round)

        def send() -> Attempt:
            scenario.send(attempt := self._new_attempt(is_light, spare))
            return attempt

        try:
            return [judge_scenario(scenario.name, send, self.baseline.noise, scenario.is_long)]
        except RefusedError as error:
            kind = NotApplicableError if scenario.is_optional else NoVerdictError
            raise kind(str(error)) from None

    def _columns(self) -> list[Result]:
        if not self._settings.weights:
            raise NotApplicableError(
                "Pass --weights to check that the server saves the right layers. Without it, the "
                "server's files are only compared with each other."
            )
        return check_columns(self._new_attempt(True), self._settings.weights, self._settings.layers)

    def _results(self, name: str, run: Callable[[], list[Result]]) -> list[Result]:
        """Call `run` for the scenario `name`, and add timing and bug advice to its results.

        NotApplicableError becomes a skipped result, and NoVerdictError an inconclusive one.
        """
        started = time.monotonic()
        try:
            results = [with_bug_advice(result, self.info.release) for result in run()]
        except NotApplicableError as error:
            results = [Result(case=name, **outcome("not-applicable", str(error)))]
        except NoVerdictError as error:
            results = [Result(case=name, **outcome("no-evidence", str(error)))]
        results[0].seconds = round(time.monotonic() - started, 2)
        return results

    def run_round(self, is_light: bool) -> Iterator[Result]:
        """Run each selected scenario once, with a reduced load if `is_light`. Yield the results.

        A failure seen while measuring the server's noise is yielded first. The check of the saved
        layers against --weights runs only in the first round. Raises ServerGoneError if the server
        stops answering.
        """
        yield from self.baseline.take_failures()
        if self._rounds == 0 and COLUMNS in self._settings.scenarios:
            self.running = COLUMNS
            yield from self._results(COLUMNS, self._columns)
        for each in SCENARIOS:
            if each.name in self._settings.scenarios:
                self.running = each.name
                run = functools.partial(self._scenario, each, is_light)
                yield from self._results(each.name, run)
        self._rounds += 1
        self._sent_before_the_round = self.connection.tokens_sent

    def fails_every_time(self, name: str) -> bool:
        """Return True if the named scenario fails in each of three more runs."""
        runs = [functools.partial(self._scenario, s, True) for s in SCENARIOS if s.name == name]
        results = (self._results(name, run)[0] for run in runs * _REPEATS_AFTER_FAILURE)
        return bool(runs) and all(result.failed for result in results)
