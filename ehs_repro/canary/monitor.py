"""Runs `canary`'s scenarios against one URL, handles outages and restarts, and collects results.

A round is one pass over the selected scenarios.
"""

import time
from contextlib import suppress
from datetime import datetime, timezone

from ..errors import InputError
from ..policy import outcome, worst_of
from ..reports import words
from ..reports.console import err
from ..reports.terminal import STYLES, say
from ..results import Finding, Result
from .baseline import BASELINE
from .rounds import Canary, Settings
from .scenarios import SCENARIOS
from .server import RefusedError, Server, ServerGoneError, ServerInfo
from .storage import Storage
from .summary import CanarySummary

_ROUNDS_BETWEEN_BASELINES = 100
_SECONDS_BETWEEN_CALLS = 2
_CHANCE_OF_A_MISS = 0.05
_ROWS_CHANGED = (
    "The server now saves different hidden states for the same prompt, as if its model had changed."
)


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _identity(info: ServerInfo) -> str:
    """Describe the served model, its weights and the vLLM release, for display and comparison."""
    weights = f" from {info.weights}" if info.weights not in (None, info.model) else ""
    return f"{info.model}{weights} on vLLM {info.release or '?'}"


def _is_good(results: list[Result]) -> bool:
    return all(result.passed or result.skipped for result in results)


class Monitor:
    """Runs the scenarios once or repeatedly, and keeps each one's worst result across restarts."""

    def __init__(self, server: Server, storage: Storage, settings: Settings) -> None:
        self._server, self._storage, self._settings = server, storage, settings
        self._canaries: list[Canary] = []
        """A `Canary` for each start of the server. The last is the current one."""
        self._started_at = _now()
        self._has_been_clean = True
        self._summary = CanarySummary(server.url)
        self.results: dict[str, Result] = {}
        """The worst result so far, by scenario name."""

    @property
    def _canary(self) -> Canary:
        return self._canaries[-1]

    def _connect(self) -> None:
        """Read the server's settings, and measure its numerical noise afresh."""
        self._storage.reset_server_state()
        self._canaries.append(canary := Canary(self._server, self._storage, self._settings))
        self._summary.release, self._summary.model = canary.info.release, canary.info.model
        say(err, f"Testing {_identity(canary.info)}.")
        canary.baseline.measure()

    def _record(self, result: Result) -> None:
        self.results[result.case] = worst_of(self.results.get(result.case), result)
        self._has_been_clean &= _is_good([result])

    def stop_for(self, error: InputError) -> None:
        """Record the input error that ended the run, as a result named `server`."""
        self._record(Result(case="server", **outcome("bad-input", str(error))))

    def _record_outage(self, name: str, error: ServerGoneError) -> None:
        """Record that the server stopped answering during the scenario `name`.

        The result is a failure only if the server itself reported an internal error. Otherwise it
        is neither a pass nor a failure, because the network may be at fault.
        """
        reason = f"The remaining scenarios were not run. {error}"
        findings = [Finding(kind="crash", message=reason)] if error.has_failed else []
        verdict = outcome("vllm" if findings else "no-evidence", reason)
        self._record(Result(case=name, findings=findings, **verdict))

    def run_once(self) -> None:
        """Run every selected scenario in full. Stop if the server goes away."""
        started = _now()
        self._connect()
        try:
            for result in self._canary.run_round(is_light=False):
                self._record(result)
                line = f"{result.case}: {result.verdict} ({result.seconds:.1f} s)"
                say(err, line, STYLES[result.verdict])
        except ServerGoneError as error:
            self._record_outage(self._canary.running, error)
        self._count_round(started)

    def _count_round(self, started: str) -> None:
        self._summary.rounds += 1
        if self._has_been_clean:  # After a bad round, later good rounds do not count.
            self._summary.last_good_round = started

    def run_rounds(self, pause: float, rounds: int | None, timeout: float) -> None:
        """Monitor the server by repeating the selected scenarios, with `pause` seconds between.

        Each pass over the scenarios, or round, sends a reduced load. Stop after `rounds` rounds, a
        failure, or an outage that lasts for `timeout` seconds.
        """
        self._connect()
        outage: tuple[str, ServerGoneError, float] | None = None
        while self._summary.rounds != rounds and not self._failed():
            try:
                if self._summary.rounds or outage:
                    time.sleep(_SECONDS_BETWEEN_CALLS if outage else pause)
                    self._prepare_round(after_outage=bool(outage))
                self._light_round()
                outage = None
            except (ServerGoneError, RefusedError) as error:
                if isinstance(error, ServerGoneError) and not outage:
                    waiting = f"Waiting up to {timeout:g} s for the server."
                    say(err, f"{_now()} {error} {waiting}", "yellow")
                    outage = self._canary.running, error, time.monotonic() + timeout
                elif not outage:
                    raise
                elif time.monotonic() > outage[2] or self._has_crashed_again(*outage[:2], error):
                    self._record_outage(*outage[:2])
                    break
        self._record_baseline_failures()
        self._find_the_suspect_period()

    def _has_crashed_again(self, scenario: str, first: ServerGoneError, latest: Exception) -> bool:
        """Return True if the server came back after a crash, and crashed in the same scenario.

        `first` is the error of the original crash, in `scenario`, and `latest` is the new error.
        """
        has_failed = first.has_failed and isinstance(latest, ServerGoneError) and latest.has_failed
        return has_failed and self._canary.running == scenario != BASELINE

    def _failed(self) -> list[str]:
        """Return the names of the results that have failed so far."""
        return [name for name, result in self.results.items() if result.failed]

    def _prepare_round(self, after_outage: bool) -> None:
        """Get ready for the next pass over the scenarios.

        Remove test files that were written late. Measure the server's noise again after an outage
        or a change of model, every 100 passes, and whenever the last measurement was unusable.
        """
        self._canary.running = BASELINE
        self._storage.clean_up(is_final=False)
        if self._handle_model_change(after_outage):
            return
        if after_outage:
            self._connect_again()
        elif (
            self._summary.rounds % _ROUNDS_BETWEEN_BASELINES == 0
            or not self._canary.baseline.is_usable
        ):
            self._canary.baseline.measure()

    def _record_baseline_failures(self) -> None:
        for failure in self._canary.baseline.take_failures():
            self._record(failure)

    def _connect_again(self) -> None:
        self._record_baseline_failures()
        self._connect()
        self._summary.restarts += 1

    def _handle_model_change(self, after_outage: bool) -> bool:
        """If the server's model, release or hidden states have changed, say so and return True.

        The server's settings and noise are then measured again. If the hidden states changed with
        neither an outage (`after_outage`) nor a sign of a restart, they may be corrupt. A failure
        is then recorded, or an inconclusive result if /metrics cannot rule out a restart.
        """
        before, now = self._canary.info, self._server.describe(self._settings.model)
        if _identity(now) != _identity(before):
            change = f"The server was {_identity(before)}, and is now {_identity(now)}."
        elif self._canary.baseline.has_changed():
            change = _ROWS_CHANGED
            if not after_outage and now.started_at == before.started_at:
                self._record(_changed_without_a_restart(is_same_process=bool(now.started_at)))
        else:
            return False
        change += " The test continues with a new measurement of the server's numerical noise."
        self._summary.server_changes.append({"time": _now(), "change": change})
        say(err, f"{_now()} {change}", "yellow")
        self._connect_again()
        return True

    def _light_round(self) -> None:
        started, results = _now(), list[Result]()
        try:
            results += self._canary.run_round(is_light=True)
            # If the model changed during the round, rows disagree without being corrupt.
            if not _is_good(results) and self._handle_model_change(after_outage=False):
                results = []
        finally:
            for result in results:
                self._record(result)
        self._count_round(started)
        say(err, f"{_now()} Round {self._summary.rounds}: {words.verdict_counts(results)}.")

    def _find_the_suspect_period(self) -> None:
        """After a failure, set the time from which the server's files may be corrupt.

        For a persistent fault, that is the start of the last pass in which no scenario failed. An
        intermittent fault can go unnoticed in a pass, so the time is then the start of the whole
        run.
        """
        if not (failed := self._failed()):
            return
        self._summary.suspect_since = self._started_at
        with suppress(InputError):
            self._summary.is_intermittent = self._is_intermittent(failed)
        if not self._summary.is_intermittent and self._summary.last_good_round:
            self._summary.suspect_since = self._summary.last_good_round

    def _is_intermittent(self, failed: list[str]) -> bool | None:
        """Return whether the fault is intermittent, by repeating each failed scenario three times.

        The result is False if some scenario in `failed` fails in all three repeats, and otherwise
        True. It is None, and nothing is repeated, if the engine died or if the server never passed
        a whole round of scenarios.
        """
        if not self._summary.last_good_round or any(self.results[n].engine_died for n in failed):
            return None
        return not any(map(self._canary.fails_every_time, failed))

    def finish(self) -> CanarySummary:
        """Remove leftover files and return the run's summary. Call this however the run ended."""
        self._storage.clean_up(is_final=True)
        summary, connections = self._summary, [canary.connection for canary in self._canaries]
        summary.requests, summary.left_behind = self._server.requests, [*self._storage.left_behind]
        summary.tokens = sum(connection.tokens_sent for connection in connections)
        if files := sum(connection.files_compared for connection in connections):
            summary.files_compared = files
            rate = 1 - _CHANCE_OF_A_MISS ** (1 / files)
            summary.smallest_detectable_fault_rate = float(f"{rate:.3g}")
        summary.left_out = [
            f"{each.name} (--open)" if each.is_open else each.name
            for each in SCENARIOS
            if each.name not in self.results
        ]
        summary.left_out.append("a full KV cache and preemption")
        if self._canaries and (noise := self._canary.baseline.noise):
            summary.noise = [*map(float, noise.level)]
        if self._canaries and self._settings.max_tokens < self._canary.info.max_model_len - 1:
            summary.left_out.append(f"prompts of over {self._settings.max_tokens} tokens")
        return summary


def _changed_without_a_restart(is_same_process: bool) -> Result:
    """Return the result for a server that now saves different states for the same prompt.

    No restart was seen. The result is a failure if /metrics confirms that the process is the same
    (`is_same_process`). Otherwise it is inconclusive, because a new model may have been loaded.
    """
    if not is_same_process:
        reason = f"{_ROWS_CHANGED} There is no sign of a restart, so the states may be corrupt."
        return Result(case=BASELINE, **outcome("no-evidence", reason))
    reason = (
        f"{_ROWS_CHANGED} /metrics shows that the server has not restarted, so this counts as "
        "corruption."
    )
    findings = [Finding(kind="wrong-values", message=reason)]
    return Result(case=BASELINE, findings=findings, **outcome("vllm", reason))
