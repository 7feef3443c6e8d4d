"""One server, from the first contact on: its noise, and a round of scenarios."""

import functools
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

from ..catalog import records
from ..errors import InputError, NoVerdictError
from ..policy import outcome
from ..results import Finding, Result
from .columns import COLUMNS, check_columns
from .judge import Noise, measure_noise
from .naming import with_records
from .prose import Prose
from .scenarios import SCENARIOS, Scenario
from .server import GoneError, RefusedError, Server
from .storage import Storage, paths_in
from .trial import Link, NotApplicableError, Trial
from .verdicts import Verdicts

_LEAST_LOAD = 49_000
_TOKENS_FOR_NOISE = 96
_TRIES_FOR_NOISE = 3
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
        self._choices, self._verdicts = choices, Verdicts()
        self.facts = facts = server.describe(choices.model)
        if (longest := min(choices.max_tokens, facts.limit - 1)) < _SHORTEST:
            raise InputError(f"Prompts may have {longest} tokens, and {_SHORTEST} are needed.")

        def tokenize(text: str, is_whole: bool) -> list[int]:
            return server.tokenize(facts.model, prompt=text, add_special_tokens=is_whole)

        self.link = Link(server, storage, facts, Prose(tokenize, Random()), longest)
        self.noise: Noise | None = None
        self._rounds = 0
        self._sent_before_the_round = 0

    def _new_trial(self, is_light: bool, spare_tokens: int = 0) -> Trial:
        """A round stays on one replica, or its requests would not meet."""
        count = self.facts.replicas or 1
        return Trial(self.link, self._rounds % count if count > 1 else None, is_light, spare_tokens)

    def measure_noise(self) -> None:
        """One flipped choice in a prompt's first rows may move all that follow."""
        for _ in range(_TRIES_FOR_NOISE):
            self.noise = self._noise_of_one_prompt()
            if self.noise and not self.noise.drowned_columns:
                return

    def _noise_of_one_prompt(self) -> Noise | None:
        """Each prefix is a batch of another shape, for which a GPU picks other kernels."""
        trial = self._new_trial(is_light=True)
        first = trial.ask(text := trial.prompt(_TOKENS_FOR_NOISE))
        first.owes_a_path = False
        trial.send(first)
        assert first.reply
        if not paths_in(first.reply.told):
            raise InputError(
                f"{self.link.server.url} does not extract hidden states: its reply has no "
                "kv_transfer_params.hidden_states_path."
            )
        lengths = (len(text) - 1, len(text) * 2 // 3, len(text) // 3 + 1)
        return measure_noise(first.saved, [trial.alone(text[:n], first.saved) for n in lengths])

    def _require_no_risk(self, scenario: Scenario) -> None:
        release = self.facts.release
        for bug in map(records.bug, () if self._choices.is_risky else scenario.risks):
            if release is None or bug.affects(release):
                raise NotApplicableError(
                    f"It may kill the engine of vLLM {release or 'of an unknown release'} "
                    f"({bug.name}); --risky sends it."
                )

    def _scenario(self, scenario: Scenario, is_light: bool) -> Result:
        self._require_no_risk(scenario)
        load = max(_LEAST_LOAD, 3 * self._choices.max_tokens - _TOKENS_FOR_NOISE)
        spare = load - (self.link.tokens_sent - self._sent_before_the_round)

        def play() -> Trial:
            scenario.play(trial := self._new_trial(is_light, spare))
            return trial

        try:
            return self._verdicts.of(scenario.name, play, self.noise, scenario.is_long)
        except RefusedError as error:
            kind = NotApplicableError if scenario.is_optional else NoVerdictError
            raise kind(str(error)) from None

    def _columns(self) -> Result:
        if not self._choices.weights:
            raise NotApplicableError(
                "With no --weights, every column is checked only against itself."
            )
        return check_columns(self._new_trial(True), self._choices.weights, self._choices.layers)

    def _result(self, name: str, run: Callable[[], Result]) -> Result:
        started = time.monotonic()
        try:
            result = with_records(run(), self.facts.release)
        except NotApplicableError as error:
            result = Result(case=name, **outcome("not-applicable", str(error)))
        except NoVerdictError as error:
            result = Result(case=name, **outcome("no-evidence", str(error)))
        result.seconds = round(time.monotonic() - started, 2)
        return result

    def round(self, is_light: bool) -> Iterator[Result]:
        """A light one lets a server's end through. Any other reports it, and stops."""
        if self._rounds == 0 and COLUMNS in self._choices.scenarios:
            yield self._result(COLUMNS, self._columns)
        for each in SCENARIOS:
            if each.name in self._choices.scenarios:
                try:
                    yield self._result(each.name, functools.partial(self._scenario, each, is_light))
                except GoneError as error:
                    if is_light:
                        raise
                    yield _stopped_in(each.name, error)
                    return
        self._rounds += 1
        self._sent_before_the_round = self.link.tokens_sent


def _stopped_in(name: str, error: GoneError) -> Result:
    """Only the server's own word shows that it has failed. A network may be at fault too."""
    reason = f"The scenarios end here. {error}"
    if not error.has_failed:
        return Result(case=name, **outcome("no-evidence", reason))
    findings = [Finding(kind="crash", message=reason)]
    return Result(case=name, findings=findings, **outcome("vllm", reason))
