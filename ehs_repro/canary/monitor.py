"""Runs rounds against one URL, through outages and restarts, and keeps what they showed."""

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
from .rounds import Canary, Choices
from .scenarios import SCENARIOS
from .server import Facts, GoneError, RefusedError, Server
from .storage import Storage
from .summary import Watched

_ROUNDS_FOR_ONE_NOISE = 100
_SECONDS_BETWEEN_CALLS = 2
_CHANCE_OF_A_MISS = 0.05
_OTHER_ROWS = "The server now gives the same prompt other rows, as another model would."


def _now() -> str:
    return datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")


def _identity(facts: Facts) -> str:
    weights = f" from {facts.weights}" if facts.weights not in (None, facts.model) else ""
    return f"{facts.model}{weights} on vLLM {facts.release or '?'}"


def _is_good(results: list[Result]) -> bool:
    return all(result.passed or result.skipped for result in results)


class Monitor:
    def __init__(self, server: Server, storage: Storage, choices: Choices) -> None:
        self._server, self._storage, self._choices = server, storage, choices
        self._canaries: list[Canary] = []
        """One for each start of the server. The last is the current one."""
        self._started_at = _now()
        self._has_been_clean = True
        self._watched = Watched(server.url)
        self.results: dict[str, Result] = {}
        """For each scenario, the worst so far."""

    @property
    def _canary(self) -> Canary:
        return self._canaries[-1]

    def _connect(self) -> None:
        self._storage.forget_the_server()
        self._canaries.append(canary := Canary(self._server, self._storage, self._choices))
        self._watched.release, self._watched.model = canary.facts.release, canary.facts.model
        say(err, f"Judging {_identity(canary.facts)}.")
        canary.baseline.measure()

    def _record(self, result: Result) -> None:
        self.results[result.case] = worst_of(self.results.get(result.case), result)
        self._has_been_clean &= _is_good([result])

    def stop_for(self, error: InputError) -> None:
        self._record(Result(case="server", **outcome("bad-input", str(error))))

    def _record_outage(self, name: str, error: GoneError) -> None:
        """Only the server's own word shows that it has failed. A network may be at fault too."""
        reason = f"The scenarios end here. {error}"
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
        except GoneError as error:
            self._record_outage(self._canary.running, error)
        self._count_round(started)

    def _count_round(self, started: str) -> None:
        self._watched.rounds += 1
        if self._has_been_clean:  # A good round after a bad one does not clear the time between.
            self._watched.last_good_round = started

    def run_rounds(self, pause: float, rounds: int | None, timeout: float) -> None:
        """Repeat light rounds until one fails, or an outage lasts for `timeout` seconds."""
        self._connect()
        outage: tuple[str, GoneError, float] | None = None
        while self._watched.rounds != rounds and not self._failed():
            try:
                if self._watched.rounds or outage:
                    time.sleep(_SECONDS_BETWEEN_CALLS if outage else pause)
                    self._prepare_round(after_outage=bool(outage))
                self._light_round()
                outage = None
            except (GoneError, RefusedError) as error:
                if isinstance(error, GoneError) and not outage:
                    say(err, f"{_now()} {error} Waiting for it, for up to {timeout:g} s.", "yellow")
                    outage = self._canary.running, error, time.monotonic() + timeout
                elif not outage:
                    raise
                elif time.monotonic() > outage[2] or self._has_crashed_again(*outage[:2], error):
                    self._record_outage(*outage[:2])
                    break
        self._record_baseline_failures()
        self._find_the_suspect_period()

    def _has_crashed_again(self, scenario: str, first: GoneError, latest: Exception) -> bool:
        """Return True if the server came back, only to fail in the same scenario."""
        has_failed = first.has_failed and isinstance(latest, GoneError) and latest.has_failed
        return has_failed and self._canary.running == scenario != BASELINE

    def _failed(self) -> list[str]:
        return [name for name, result in self.results.items() if result.failed]

    def _prepare_round(self, after_outage: bool) -> None:
        self._canary.running = BASELINE
        self._storage.clean_up(is_final=False)
        if self._notice_a_change(after_outage):
            return
        if after_outage:
            self._connect_again()
        elif (
            self._watched.rounds % _ROUNDS_FOR_ONE_NOISE == 0 or not self._canary.baseline.is_usable
        ):
            self._canary.baseline.measure()

    def _record_baseline_failures(self) -> None:
        for failure in self._canary.baseline.take_failures():
            self._record(failure)

    def _connect_again(self) -> None:
        self._record_baseline_failures()
        self._connect()
        self._watched.restarts += 1

    def _notice_a_change(self, after_outage: bool) -> bool:
        """If the server has become another model, report that and take a new baseline."""
        before, now = self._canary.facts, self._server.describe(self._choices.model)
        if _identity(now) != _identity(before):
            change = f"The server was {_identity(before)}, and is now {_identity(now)}."
        elif self._canary.baseline.has_changed():
            change = _OTHER_ROWS
            if not after_outage and now.started_at == before.started_at:
                self._record(_changed_without_a_restart(is_same_process=bool(now.started_at)))
        else:
            return False
        change += " Its files from now on are compared with a new baseline."
        self._watched.server_changes.append({"time": _now(), "change": change})
        say(err, f"{_now()} {change}", "yellow")
        self._connect_again()
        return True

    def _light_round(self) -> None:
        started, results = _now(), list[Result]()
        try:
            results += self._canary.run_round(is_light=True)
            # Rows from before and after a change of model disagree, which is no corruption.
            if not _is_good(results) and self._notice_a_change(after_outage=False):
                results = []
        finally:
            for result in results:
                self._record(result)
        self._count_round(started)
        say(err, f"{_now()} Round {self._watched.rounds}: {words.tally(results)}.")

    def _find_the_suspect_period(self) -> None:
        """Good rounds show the time before them to be clean only of a fault that never passes."""
        if not (failed := self._failed()):
            return
        self._watched.suspect_since = self._started_at
        with suppress(InputError):
            self._watched.is_intermittent = self._is_intermittent(failed)
        if not self._watched.is_intermittent and self._watched.last_good_round:
            self._watched.suspect_since = self._watched.last_good_round

    def _is_intermittent(self, failed: list[str]) -> bool | None:
        """Return None if no good round came before, or the server failed as a whole."""
        if not self._watched.last_good_round or any(self.results[n].engine_died for n in failed):
            return None
        return not any(map(self._canary.fails_every_time, failed))

    def finish(self) -> Watched:
        """Clean up and return the summary, whatever has ended the run."""
        self._storage.clean_up(is_final=True)
        watched, links = self._watched, [canary.link for canary in self._canaries]
        watched.requests, watched.left_behind = self._server.requests, [*self._storage.left_behind]
        watched.tokens = sum(link.tokens_sent for link in links)
        if files := sum(link.files_compared for link in links):
            watched.files_compared = files
            rate = 1 - _CHANCE_OF_A_MISS ** (1 / files)
            watched.smallest_detectable_fault_rate = float(f"{rate:.3g}")
        watched.left_out = [
            f"{each.name} (--open)" if each.is_open else each.name
            for each in SCENARIOS
            if each.name not in self.results
        ]
        watched.left_out.append("a full cache, and preemption")
        if self._canaries and (noise := self._canary.baseline.noise):
            watched.noise = [*map(float, noise.usual)]
        if self._canaries and self._choices.max_tokens < self._canary.facts.limit - 1:
            watched.left_out.append(f"prompts of over {self._choices.max_tokens} tokens")
        return watched


def _changed_without_a_restart(is_same_process: bool) -> Result:
    if not is_same_process:
        reason = f"{_OTHER_ROWS} Nothing shows that it was restarted, so it may be corrupt."
        return Result(case=BASELINE, **outcome("no-evidence", reason))
    reason = f"{_OTHER_ROWS} Its process has not been restarted."
    findings = [Finding(kind="wrong-values", message=reason)]
    return Result(case=BASELINE, findings=findings, **outcome("vllm", reason))
