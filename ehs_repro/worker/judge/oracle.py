"""Compares tokens and saved rows with the model's known output.

What is right comes from the model and the prompts alone. The sanitizer's records only
add to the story of a wrong row, or report damage that no file shows.
"""

import itertools
import math

import torch

from ...cases import Case
from ...results import Finding, Kind, RequestResult, describe_rows
from ..compat import releases
from ..drivers.client import Reader, Saved, UnreadableError
from ..models.reference import LlamaReference, Reference
from .explain import Explainer, Origin, unseen_damage
from .records import RequestRecord, Run


def _finite(value: torch.Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


class Oracle:
    def __init__(self, case: Case, reference: Reference, reader: Reader) -> None:
        self._case = case
        self._reference = reference
        self._reader = reader
        self._layers = sorted(case.layers)
        self._earlier: list[Origin] = []

    def judge(self, run: Run) -> list[RequestResult]:
        """Adds its findings to the run."""
        truths = [played.prompt + self._right_output(played) for played in run.requests]
        origins = [
            Origin(f"request {played.index}", truth, played)
            for played, truth in zip(run.requests, truths, strict=True)
        ]
        explainer = Explainer(self._reference, self._layers, origins + self._earlier)
        self._earlier += [Origin("an earlier request", truth, None) for truth in truths]
        return [
            self._judge_request(run, played, truth, explainer)
            for played, truth in zip(run.requests, truths, strict=True)
        ]

    def _right_output(self, played: RequestRecord) -> list[int]:
        room = self._case.max_model_len - len(played.prompt)
        return self._reference.generate(played.prompt, min(played.spec.max_tokens, room))

    def _judge_request(
        self, run: Run, played: RequestRecord, truth: list[int], explainer: Explainer
    ) -> RequestResult:
        result = RequestResult(
            request_index=played.index,
            prompt_len=len(played.prompt),
            generated_tokens=len(played.output),
            aborted=played.aborted,
        )
        self._check_tokens(run, played, truth[len(played.prompt) :], result)
        if not self._case.extracts:
            return result
        result.max_abs_diff = None
        try:
            saved = self._reader.read(played)
        except UnreadableError as error:
            _report(run, played, "missing-file", f"its saved states cannot be read ({error})")
            return result
        if saved:
            self._check_saved(run, played, truth, saved, result, explainer)
        elif played.finished:
            _report(run, played, "missing-file", "it finished, but nothing was saved")
        else:
            result.max_abs_diff = 0.0 if played.aborted else None
        computed = len(played.prompt) + max(len(played.output) - 1, 0)
        saved_rows = result.hidden_states_shape[0] if result.hidden_states_shape else 0
        damaged = {row for row in played.damage if row < computed}
        damaged |= {row for row in played.unwritten if row < saved_rows}
        run.findings += unseen_damage(played, sorted(damaged - set(result.mismatch_rows)))
        return result

    def _check_tokens(
        self, run: Run, played: RequestRecord, right: list[int], result: RequestResult
    ) -> None:
        got = played.output
        if played.aborted:
            right = right[: len(got)]
        if any(a == b for a, b in itertools.pairwise(right[:-1])):
            run.reach("repeated-token", played)
        differences = [abs(a - b) for a, b in zip(got, right, strict=False)]
        result.token_ids_match = got == right
        result.max_abs_diff = float(max(differences, default=0)) if len(got) == len(right) else None
        if any(differences):
            at = next(index for index, difference in enumerate(differences) if difference)
            repeat = ", a repeat of the one before" * (at > 0 and got[at] == got[at - 1])
            text = f"generated token {at} is {got[at]}{repeat}, but should be {right[at]}"
            _report(run, played, "wrong-tokens", text)
        elif got != right:
            _report(
                run, played, "wrong-tokens", f"it generated {len(got)} tokens, not {len(right)}"
            )

    def _tokens_to_save(
        self, run: Run, played: RequestRecord, truth: list[int], saved: Saved
    ) -> list[int]:
        if not (played.spec.include_output_tokens and releases.saves_output_rows()):
            return played.prompt
        if played.aborted:  # Any length is right, so long as rows and tokens agree.
            return truth[: len(saved.token_ids)]
        if len(truth) - 1 > len(played.prompt):
            run.reach("output-rows", played)
        return truth[:-1]  # The last token is never fed to the model.

    def _check_saved(
        self,
        run: Run,
        played: RequestRecord,
        truth: list[int],
        saved: Saved,
        result: RequestResult,
        explainer: Explainer,
    ) -> None:
        tokens, states = self._tokens_to_save(run, played, truth, saved), saved.hidden_states
        result.hidden_states_path = saved.path
        result.hidden_states_shape = list(states.shape)
        if saved.token_ids != tokens:
            result.token_ids_match = False
            text = f"its {len(saved.token_ids)} saved token ids are not its {len(tokens)} tokens"
            _report(run, played, "wrong-token-ids", text)
        if not tokens:
            result.max_abs_diff = None if len(states) else 0.0
            return
        if self._case.expect_refusal == "layer-ids":
            result.column_layers = explainer.column_layers(tokens, states)
            return
        expected = self._reference.states(tokens, self._layers)
        if states.shape[1:] != expected.shape[1:] or len(states) > len(expected):
            text = f"its states have shape {list(states.shape)}, not {list(expected.shape)}"
            return _report(run, played, "wrong-shape", text)
        missing = list(range(len(states), len(expected)))
        if missing:
            text = f"{len(states)} rows were saved for {len(tokens)} tokens"
            text += f", so {describe_rows(missing)} {'are' if missing[1:] else 'is'} missing"
            _report(run, played, "missing-rows", text, missing)
        if len(states):
            self._compare(run, played, tokens[: len(states)], states, expected, result, explainer)
        if missing:
            result.mismatch_rows += missing
            result.max_abs_diff = result.max_abs_diff or None

    def _compare(
        self,
        run: Run,
        played: RequestRecord,
        tokens: list[int],
        states: torch.Tensor,
        expected: torch.Tensor,
        result: RequestResult,
        explainer: Explainer,
    ) -> None:
        errors = (states.float() - expected[: len(states)].float()).abs().amax(dim=2)
        wrong = ~(errors <= self._reference.tolerance)  # Written so that NaN is wrong.
        result.max_abs_diff = _finite(torch.where(wrong, errors, 0).max())
        result.mismatch_rows = wrong.any(dim=1).nonzero().flatten().tolist()
        result.last_row_sum = _finite(states[-1].float().sum())
        result.last_row_mean = _finite(states[-1].float().mean())
        if result.mismatch_rows:
            run.findings += explainer.wrong_rows(played, tokens, states, wrong)
        if isinstance(self._reference, LlamaReference):
            result.raw_abs_diff = _finite(errors.max())
            result.column_layers = explainer.column_layers(tokens, states)
            run.note(f"The saved columns hold layers {result.column_layers}.")
            if self._layers[-1] == self._case.num_layers:
                _check_logits(run, played, self._reference, tokens, states[:, -1])


def _check_logits(
    run: Run, played: RequestRecord, llama: LlamaReference, tokens: list[int], final: torch.Tensor
) -> None:
    error = float((llama.logits_from(final) - llama.logits(tokens)).abs().max())
    if error <= llama.tolerance:
        run.note("lm_head(norm(last column)) gives the model's logits.")
    else:
        text = f"lm_head(norm(last column)) differs from the model's logits by {error:.3g}"
        _report(run, played, "wrong-logits", text)


def _report(
    run: Run, played: RequestRecord, kind: Kind, text: str, rows: list[int] | None = None
) -> None:
    message = f"request {played.index}{' (aborted)' * played.aborted}: {text}."
    run.findings.append(Finding(kind=kind, message=message, request=played.index, rows=rows or []))
