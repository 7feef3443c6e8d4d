"""Measures a server's numerical noise, and detects when the server's model changes."""

from collections.abc import Callable

from ..errors import InputError
from ..results import Result
from . import judge
from .attempt import Attempt
from .judge import Noise, measure_noise
from .reading import SavedFile
from .storage import paths_in
from .verdicts import certain_findings, result_of

BASELINE = "baseline"
"""The name under which failures in the requests that measure the server's noise are reported."""

_TOKENS_FOR_NOISE, _TOKENS_TO_RECHECK = 96, 24
_ATTEMPTS_FOR_NOISE = 3


class Baseline:
    """The server's measured numerical noise, and one prompt's hidden states to compare with later.

    Resending that prompt shows whether the server's model has changed.
    """

    def __init__(self, new_attempt: Callable[[], Attempt]) -> None:
        self._new_attempt = new_attempt
        self.noise: Noise | None = None
        self._reference: SavedFile | None = None
        self._failures: list[Result] = []

    @property
    def is_usable(self) -> bool:
        """Whether the noise was measured, and is low enough in every layer to detect wrong rows."""
        return judge.is_usable(self.noise)

    def measure(self) -> None:
        """Measure how much the hidden states vary between requests with the same tokens.

        Any corrupt file seen while doing so is recorded as a failure. Up to three prompts are
        tried, because a corrupt file, or an MoE router picking another expert on a near tie, can
        ruin a measurement.
        """
        attempts: list[Attempt] = []
        for _ in range(_ATTEMPTS_FOR_NOISE):
            attempts.append(attempt := self._send_prefixes())
            self._reference, *prefixes = attempt.saved
            self.noise = measure_noise(self._reference, prefixes)
            if self.is_usable:
                break
        else:
            self._use_agreeing_pair(attempts)
        for attempt in attempts:
            self._judge(attempt)

    def _send_prefixes(self) -> Attempt:
        """Send a new prompt and then three of its prefixes, one at a time.

        Each length gives a different batch shape, for which a GPU may pick different kernels.
        """
        attempt = self._new_attempt()
        first = attempt.new_request(text := attempt.prompt(_TOKENS_FOR_NOISE))
        first.expects_path = False
        attempt.send(first)
        assert first.reply
        if not paths_in(first.reply.transfer_params):
            raise InputError(
                f"{attempt.connection.server.url} does not extract hidden states: its reply has no "
                "kv_transfer_params.hidden_states_path. Check the server's --speculative-config "
                "and --kv-transfer-config."
            )
        for length in (len(text) - 1, len(text) * 2 // 3, len(text) // 3 + 1):
            attempt.send_alone(text[:length], first.saved)
        return attempt

    def _use_agreeing_pair(self, attempts: list[Attempt]) -> None:
        """Measure the noise from just two files, a prompt's and one prefix's, as a last resort.

        This runs when the noise measured over all files of each of `attempts` was unusable. The
        first pair whose hidden states nearly agree is used. Such a pair shows that the earlier
        measurements were high because of corruption, not noise.
        """
        for reference, *prefixes in (attempt.saved for attempt in attempts):
            for prefix in prefixes:
                if judge.is_usable(noise := measure_noise(reference, [prefix])):
                    self.noise, self._reference = noise, reference
                    return

    def _judge(self, attempt: Attempt, counted_before: int = 0) -> None:
        """Record a failure if the attempt's files have damage that numerical noise cannot explain.

        `attempt` holds the files of a few test requests. Those that could be compared with another
        file are added to the report's count of compared files, except for `counted_before` of them,
        which are in that count already.
        """
        compared = judge.count_compared(attempt.saved, self.noise)
        attempt.connection.files_compared += max(compared - counted_before, 0)
        if findings := certain_findings(attempt, self.noise):
            self._failures.append(result_of(BASELINE, attempt, self.noise, findings))

    def take_failures(self) -> list[Result]:
        """Return a list with the first failure seen while measuring the noise, or an empty list.

        All the stored failures are cleared.
        """
        failures, self._failures = self._failures, []
        return failures[:1]

    def has_changed(self) -> bool:
        """Return True if the server's hidden states have changed, as after loading another model.

        The first 24 tokens of the prompt that was used to measure the noise are sent again, up to
        twice. For True, both new files must agree with each other, and differ from that prompt's
        original file in shape, or by more than the noise tolerance in most rows. Otherwise, any
        clear damage in the new files is recorded as a failure.
        """
        if not (self._reference and self.is_usable) or self._reference.faults:
            return False
        attempt, tokens = self._new_attempt(), self._reference.tokens[:_TOKENS_TO_RECHECK]
        attempt.saved.append(self._reference)
        first = attempt.send_alone(tokens, self._reference)
        if self._differs(first):
            second = attempt.send_alone(tokens, self._reference)
            if self._differs(second) and judge.are_repeats(first, second):
                return True
        self._judge(attempt, counted_before=1)
        return False

    def _differs(self, saved: SavedFile) -> bool:
        """Return True if `saved` no longer matches the file saved when the noise was measured.

        That means another number of layers or hidden size, or an error above the noise tolerance in
        most rows. Return False if `saved` is damaged.
        """
        assert self.noise and self._reference
        if saved.faults or not (saved.shape and self._reference.shape):
            return False
        errors = self.noise.scale.errors(saved)
        is_wrong = (errors > self.noise.tolerance).any(axis=1)
        return saved.shape[1:] != self._reference.shape[1:] or 2 * is_wrong.sum() > len(is_wrong)
