"""Runs one full round against a server, or light ones for as long as asked, and reports."""

import os
import time
from contextlib import suppress
from datetime import datetime, timezone

from ..canary.columns import COLUMNS
from ..canary.rounds import Canary, Choices
from ..canary.scenarios import SCENARIOS
from ..canary.server import GoneError, RefusedError, Server
from ..canary.storage import Storage
from ..errors import Exit, InputError, did_you_mean
from ..formats.canary_results import Watched
from ..layer_ids import parse_ids
from ..policy import Expected, Tried, decide, worst_of
from ..reports import documents, words
from ..reports.canary import print_canary
from ..reports.console import err
from ..reports.terminal import STYLES, say
from ..results import Result
from .canary_options import CanaryOptions

_ROUNDS_FOR_ONE_NOISE = 100
_SECONDS_BETWEEN_CALLS = 2


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _scenarios(options: CanaryOptions) -> list[str]:
    known = [COLUMNS, *(each.name for each in SCENARIOS)]
    for name in options.only or ():
        if name not in known:
            raise InputError(
                f"--only {name}: there is no such scenario.{did_you_mean(name, known)}"
            )
    usual = [
        each.name
        for each in SCENARIOS
        if (options.includes_open if each.is_open else each.is_light or not options.repeats)
    ]
    return options.only or [COLUMNS, *usual]


def _choices(options: CanaryOptions) -> Choices:
    if options.layers is not None and not options.weights:
        raise InputError("--layers needs --weights: only a model can tell what a column holds.")
    layers = None if options.layers is None else sorted(parse_ids([options.layers]))
    if layers and (layers[0] < 0 or len(set(layers)) < len(layers)):
        raise InputError(f"The layer ids {layers} repeat or are negative.")
    return Choices(
        options.model,
        options.weights,
        layers,
        options.max_tokens,
        options.risky,
        _scenarios(options),
    )


class _Watch:
    def __init__(self, url: str, options: CanaryOptions) -> None:
        self._options, self._choices = options, _choices(options)
        key = os.environ.get("VLLM_API_KEY") or os.environ.get("OPENAI_API_KEY", "")
        self._server = Server(url, key, options.timeout)
        self._storage = Storage(options.states, options.timeout)
        self._canary: Canary | None = None
        self._earlier_tokens = 0
        self.results: dict[str, Result] = {}
        """For each scenario, the worst so far."""
        self.watched = Watched(self._server.url)

    def _connected(self) -> Canary:
        self._earlier_tokens += self._canary.link.tokens_sent if self._canary else 0
        self._canary = None
        self._storage.forget_the_server()
        self._canary = canary = Canary(self._server, self._storage, self._choices)
        self.watched.release, self.watched.model = canary.facts.release, canary.facts.model
        canary.measure_noise()
        return canary

    def _round(self, canary: Canary) -> list[Result]:
        started, results = _now(), []
        for result in canary.round(is_light=self._options.repeats):
            results.append(result)
            self.results[result.case] = worst_of(self.results.get(result.case), result)
            if not self._options.repeats:
                line = f"{result.case}: {result.verdict} ({result.seconds:.1f} s)"
                say(err, line, STYLES[result.verdict])
        self.watched.rounds += 1
        if all(result.verdict in ("pass", "skip") for result in results):
            self.watched.last_good_round = started
        return results

    def _back_again(self, error: GoneError) -> Canary:
        say(err, f"{_now()} {error} Waiting for it.", "yellow")
        while True:
            time.sleep(max(self._options.every or 0, _SECONDS_BETWEEN_CALLS))
            with suppress(GoneError, RefusedError):
                canary = self._connected()
                self._storage.clean_up()
                self.watched.restarts += 1
                return canary
            self._storage.clean_up()

    def run(self) -> None:
        canary, options = self._connected(), self._options
        say(err, f"Judging {canary.facts.model} on vLLM {canary.facts.release or '?'}.")
        if not options.repeats:
            self._round(canary)
            return
        while True:
            try:
                results = self._round(canary)
                say(err, f"{_now()} Round {self.watched.rounds}: {words.tally(results)}.")
                has_failed = any(result.verdict == "fail" for result in results)
                if has_failed or self.watched.rounds == options.rounds:
                    return
                time.sleep(options.every or 0)
                is_due = self.watched.rounds % _ROUNDS_FOR_ONE_NOISE == 0
                if is_due or not canary.noise or canary.noise.drowned_columns:
                    canary.measure_noise()
            except GoneError as error:
                canary = self._back_again(error)

    def finish(self) -> None:
        """Whatever has ended the run."""
        self._storage.clean_up()
        watched, canary, options = self.watched, self._canary, self._options
        watched.requests, watched.left_behind = self._server.requests, self._storage.left_behind
        watched.tokens = self._earlier_tokens + (canary.link.tokens_sent if canary else 0)
        watched.noise = [*map(float, canary.noise.usual)] if canary and canary.noise else []
        watched.left_out = [
            f"{each.name} (--open)" if each.is_open else each.name
            for each in SCENARIOS
            if each.name not in self.results
        ]
        watched.left_out.append("a full cache, and preemption")
        if canary and options.max_tokens < canary.facts.limit - 1:
            watched.left_out.append(f"prompts of over {options.max_tokens} tokens")


def run_canary(url: str, options: CanaryOptions) -> Exit:
    outputs = options.outputs()
    watch, interrupted = _Watch(url, options), False
    try:
        watch.run()
    except KeyboardInterrupt:
        interrupted = True
    finally:
        watch.finish()
    release = watch.watched.release or "unknown"
    tried = [Tried(result, Expected(release)) for result in watch.results.values()]
    results, status = decide(tried, interrupted)
    print_canary(outputs.console, results, watch.watched, options.repeats)
    json = documents.as_json(release, results, **vars(watch.watched))
    outputs.write_results(release, results, json=json)
    return status
