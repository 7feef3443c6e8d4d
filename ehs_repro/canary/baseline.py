"""Measures a server's noise, and keeps one prompt's rows to notice when its model changes."""

from collections.abc import Callable

from ..errors import InputError
from ..results import Result
from . import judge
from .attempt import Trial
from .judge import Noise, measure_noise
from .reading import Saved
from .storage import paths_in
from .verdicts import certain_findings, result_of

BASELINE = "baseline"
"""The name of the result for a wrong file among the requests sent from here."""

_TOKENS_FOR_NOISE, _TOKENS_TO_RECHECK = 96, 24
_TRIES_FOR_NOISE = 3


def _is_usable(noise: Noise | None) -> bool:
    return noise is not None and not noise.drowned_columns


class Baseline:
    def __init__(self, new_trial: Callable[[], Trial]) -> None:
        self._new_trial = new_trial
        self.noise: Noise | None = None
        self._reference: Saved | None = None
        self._failures: list[Result] = []

    @property
    def is_usable(self) -> bool:
        return _is_usable(self.noise)

    def measure(self) -> None:
        """Try a few prompts, since one routing flip or corrupt file can spoil a measurement."""
        trials: list[Trial] = []
        for _ in range(_TRIES_FOR_NOISE):
            trials.append(trial := self._send_prefixes())
            self._reference, *prefixes = trial.saved
            self.noise = measure_noise(self._reference, prefixes)
            if self.is_usable:
                break
        else:
            self._use_a_quiet_pair(trials)
        for trial in trials:
            self._judge(trial)

    def _send_prefixes(self) -> Trial:
        """Each prefix is a batch of another shape, for which a GPU picks other kernels."""
        trial = self._new_trial()
        first = trial.ask(text := trial.prompt(_TOKENS_FOR_NOISE))
        first.owes_a_path = False
        trial.send(first)
        assert first.reply
        if not paths_in(first.reply.told):
            raise InputError(
                f"{trial.link.server.url} does not extract hidden states: its reply has no "
                "kv_transfer_params.hidden_states_path."
            )
        for length in (len(text) - 1, len(text) * 2 // 3, len(text) // 3 + 1):
            trial.alone(text[:length], first.saved)
        return trial

    def _use_a_quiet_pair(self, trials: list[Trial]) -> None:
        """If two files agree, then what drowned the measurement was corruption and not noise."""
        for reference, *prefixes in (trial.saved for trial in trials):
            for prefix in prefixes:
                if _is_usable(noise := measure_noise(reference, [prefix])):
                    self.noise, self._reference = noise, reference
                    return

    def _judge(self, trial: Trial, counted_before: int = 0) -> None:
        compared = judge.count_compared(trial.saved, self.noise)
        trial.link.files_compared += max(compared - counted_before, 0)
        if findings := certain_findings(trial, self.noise):
            self._failures.append(result_of(BASELINE, trial, self.noise, findings))

    def take_failures(self) -> list[Result]:
        failures, self._failures = self._failures, []
        return failures[:1]

    def has_changed(self) -> bool:
        """Return True if the server now gives the baseline's prompt other rows, consistently."""
        if not (self._reference and self.is_usable) or self._reference.faults:
            return False
        trial, tokens = self._new_trial(), self._reference.tokens[:_TOKENS_TO_RECHECK]
        trial.saved.append(self._reference)
        first = trial.alone(tokens, self._reference)
        if self._differs(first):
            second = trial.alone(tokens, self._reference)
            if self._differs(second) and judge.are_repeats(first, second):
                return True
        self._judge(trial, counted_before=1)
        return False

    def _differs(self, saved: Saved) -> bool:
        assert self.noise and self._reference
        if saved.faults or not (saved.shape and self._reference.shape):
            return False
        errors = self.noise.scale.errors(saved)
        is_wrong = (errors > self.noise.tolerance).any(axis=1)
        return saved.shape[1:] != self._reference.shape[1:] or 2 * is_wrong.sum() > len(is_wrong)
