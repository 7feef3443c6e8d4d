"""Compares the generated tokens and saved hidden states with the model's known output.

The expected values come only from the model and the prompts. The logged cache writes are used only
to explain a wrong row, or to report a faulty write that no saved file shows.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from ...cases import Case
from ...results import Detail, Finding, RequestResult, counted, describe_rows
from ..compat.storage import KEYS
from ..models.base import Model, model_for_request
from ..models.tokens import stop_token
from .delivery import check_failed_write, check_format, check_protocol
from .explain import Explainer, Origin, unseen_damage
from .records import Files, RequestRecord, Run, Saved
from .stopping import check_stop, ran_past_stop_token

_LEAST_LOGPROB = -9999
"""The value that the server returns in place of a logprob of minus infinity."""


def _finite(value: torch.Tensor) -> float | None:
    return float(value) if math.isfinite(value) else None


def _is_bitwise_equal(expected: torch.Tensor, states: torch.Tensor) -> bool:
    """Return True if the tensors have the same dtype and identical bytes."""
    bits = (each.contiguous().view(torch.uint8).numpy() for each in (expected, states))
    return states.dtype == expected.dtype and np.array_equal(*bits)


class Oracle:
    """Checks each request's tokens, logprobs and saved file, and adds its findings to the run.

    `was_cut_short` means that the engine raised or stalled. Only the output delivered before that
    is then checked.
    """

    def __init__(
        self, case: Case, model: Model, run: Run, earlier: Sequence[list[int]], was_cut_short: bool
    ) -> None:
        self._case, self._model, self._run = case, model, run
        self._was_cut_short = was_cut_short
        self._layers = sorted(case.layers)
        self._expected_sequences = {
            record: model.prompt_with_output(
                record.prompt, record.spec, case.max_model_len, record.output
            )
            for record in run.requests
        }
        """For each request, the prompt followed by the tokens that the model should generate."""
        origins = [
            Origin(f"request {r.index}", sequence, r, self._model_of(r))
            for r, sequence in self._expected_sequences.items()
        ]
        origins += [Origin("an earlier request", sequence, None, model) for sequence in earlier]
        self._explainer_for = functools.cache(
            lambda own_model: Explainer(own_model, self._layers, origins, run.captured)
        )

    def _model_of(self, record: RequestRecord) -> Model:
        return model_for_request(self._model, record.spec)

    def judge(self, files: Files) -> list[RequestResult]:
        """Check every request's tokens and saved file, and return one `RequestResult` for each."""
        results = [self._judge_request(record, files) for record in self._run.requests]
        for name in files.extra_files:
            message = f"The storage folder contains the file {name}, which belongs to no request."
            self._run.findings.append(Finding(kind="stray-file", message=message))
        return results

    def _judge_request(self, record: RequestRecord, files: Files) -> RequestResult:
        run, saved = self._run, files.by_name.get(record.name)
        result = RequestResult(
            request_index=record.index,
            completion=record.completion,
            prompt_len=len(record.prompt),
            generated_tokens=len(record.output),
            aborted=record.aborted,
        )
        check_stop(run, record, self._case.max_model_len)
        self._check_tokens(record, result)
        if self._model.has_logits:
            self._check_logits(record)
            self._check_prompt_logprobs(record)
        if not self._case.extracts:
            return result
        result.max_abs_diff = None
        if saved:
            check_protocol(run, record, saved)
        if self._case.storage and not (saved and saved.tensors):
            result.max_abs_diff = 0.0
            check_failed_write(run, record, saved)
            return result
        if saved and saved.unreadable:
            text = f"the saved hidden states cannot be read ({saved.unreadable})"
            run.report(record, "missing-file", text)
            return result
        if saved and saved.tensors is not None:
            if check_format(run, record, saved, self._model.dtype):
                self._check_saved(record, saved, files.holds_outputs, result)
        elif self._was_cut_short:
            return result
        elif record.finished:
            run.report(
                record, "missing-file", "the request finished, but no hidden states were saved"
            )
        elif record.aborted:
            result.max_abs_diff = 0.0
        computed = len(record.prompt) + max(len(record.output) - 1, 0)
        saved_rows = result.hidden_states_shape[0] if result.hidden_states_shape else 0
        damaged = {row for row in record.damage if row < computed}
        damaged |= {row for row in record.unwritten if row < saved_rows}
        run.findings += unseen_damage(record, sorted(damaged - set(result.mismatch_rows)))
        return result

    def _check_tokens(self, record: RequestRecord, result: RequestResult) -> None:
        got, right = record.output, self._expected_sequences[record][len(record.prompt) :]
        if record.aborted or (self._was_cut_short and not record.finished):
            right = right[: len(got)]
        elif record.spec.stop:  # The last step may return one token after the stop token.
            stopped = right.index(stop_token(right)) + 1
            right = right[: min(max(len(got), stopped), stopped + 1)]
        if record.spec.sampling and record.finished:
            free, limit = record.spec.changed(sampling=None), self._case.max_model_len
            if record.prompt + right != self._model.prompt_with_output(
                record.prompt, free, limit, right
            ):
                self._run.reach("sampling-changed-output", record)
        if any(a == b for a, b in itertools.pairwise(right[:-1])):
            self._run.reach("repeated-token", record)
        differences = [abs(a - b) for a, b in zip(got, right, strict=False)]
        result.token_ids_match = got == right
        result.max_abs_diff = float(max(differences, default=0)) if len(got) == len(right) else None
        if any(differences):
            at = next(index for index, difference in enumerate(differences) if difference)
            repeat = " (the previous token again)" if at > 0 and got[at] == got[at - 1] else ""
            text = f"output token {at} has id {got[at]}{repeat}, but should have id {right[at]}"
            sampling = record.spec.sampling
            text += " under the request's sampling settings" if sampling else ""
            detail = "bad-word" if sampling and sampling.bad_word else None
            self._run.report(record, "wrong-tokens", text, detail=detail)
        elif got != right and not ran_past_stop_token(record):
            text = f"vLLM generated {counted(len(got), 'token')}, but should generate {len(right)}"
            self._run.report(record, "wrong-tokens", text)

    def _check_logits(self, record: RequestRecord) -> None:
        """Report the first output token whose logprobs do not match those of the expected logits.

        A difference up to the model's `logit_slack` is allowed. Logprobs can be wrong even when the
        sampled token is right.
        """
        if not record.logprobs:
            return
        tokens = record.prompt + record.output[:-1]
        every = self._model_of(record).logits(tokens)[len(record.prompt) - 1 :]
        for at, (got, logits) in enumerate(zip(record.logprobs, every, strict=True)):
            expected = logits.log_softmax(0)[[*got]]
            if (sampling := record.spec.sampling) and sampling.structured_output:
                # A grammar is the only setting that vLLM applies before it computes logprobs.
                got = {token: value for token, value in got.items() if value > _LEAST_LOGPROB}
                expected = logits[[*got]].log_softmax(0)
            error = (torch.tensor([*got.values()]) - expected).abs().max()
            if not error <= (slack := self._model.logit_slack(logits)):
                text = (
                    f"the logprobs of output token {at} differ from the reference by {error:.2g}, "
                    f"which exceeds the tolerance of {slack:.2g}"
                )
                return self._run.report(record, "wrong-logits", text)

    def _check_prompt_logprobs(self, record: RequestRecord) -> None:
        if (got := record.prompt_logprobs) is None:
            return
        run, prompt = self._run, record.prompt
        if len(got) != len(prompt) - 1:
            text = (
                f"vLLM returned {len(got)} prompt logprobs for a prompt of {len(prompt)} tokens, "
                f"but should return {len(prompt) - 1}"
            )
            return run.report(record, "wrong-prompt-logprobs", text)
        every = self._model_of(record).logits(prompt + record.output[:-1])
        for at, (logprob, logits) in enumerate(zip(got, every, strict=False), 1):
            run.reach("prompt-logprobs", record)
            error = abs(logprob - float(logits.log_softmax(0)[prompt[at]]))
            if not error <= (slack := self._model.logit_slack(logits)):
                text = (
                    f"the logprob of prompt token {at} differs from the reference by {error:.2g}, "
                    f"which exceeds the tolerance of {slack:.2g}"
                )
                return run.report(record, "wrong-prompt-logprobs", text)

    def _tokens_to_save(self, record: RequestRecord, saved: int, holds_outputs: bool) -> list[int]:
        """Return the tokens whose hidden states the request's file should hold.

        `saved` is the number of tokens that the file does hold. It decides the expected length
        after an abort or a stop string, where that length depends on timing. `holds_outputs` says
        whether this vLLM can save the hidden states of generated tokens too.
        """
        sequence = self._expected_sequences[record]
        with_outputs = record.spec.include_output_tokens and holds_outputs
        if record.aborted:  # Any length is acceptable, as long as the rows match the tokens.
            return (sequence if with_outputs else record.prompt)[:saved]
        if not with_outputs:
            return record.prompt
        if record.spec.stop:  # The engine keeps generating until it is told about the stop.
            return sequence[: max(saved, len(record.prompt) + len(record.output) - 1)]
        if len(sequence) - 1 > len(record.prompt):
            self._run.reach("output-rows", record)
        return sequence[:-1]  # The last token is never fed to the model.

    def _check_saved(
        self, record: RequestRecord, saved: Saved, holds_outputs: bool, result: RequestResult
    ) -> None:
        """Check the token ids, shape and values of one request's saved file, and fill in `result`.

        `holds_outputs` says whether this vLLM can save the hidden states of generated tokens.
        """
        assert saved.tensors
        run, (states, ids) = self._run, (saved.tensors[key] for key in KEYS)
        token_ids = ids.flatten().tolist()
        count = len(states if record.spec.prompt_embeds else token_ids)
        tokens = self._tokens_to_save(record, count, holds_outputs)
        result.hidden_states_path = saved.path
        result.hidden_states_shape = list(states.shape)
        # With prompt embeddings, vLLM does not know the token ids.
        if token_ids != tokens and not record.spec.prompt_embeds:
            result.token_ids_match = False
            text = (
                f"the file's token_ids ({len(token_ids)} ids) do not match the request's tokens "
                f"({len(tokens)} ids)"
            )
            run.report(record, "wrong-token-ids", text)
        if not tokens:
            result.max_abs_diff = None if len(states) else 0.0
            return
        if self._case.expect_refusal == "layer-ids":
            result.column_layers = self._explainer_for(self._model).column_layers(tokens, states)
            return
        expected = self._model_of(record).states(tokens, self._layers)
        if states.shape[1:] != expected.shape[1:] or len(states) > len(expected):
            text = (
                f"the saved hidden states have shape {list(states.shape)}, but should have shape "
                f"{list(expected.shape)}"
            )
            return run.report(record, "wrong-shape", text)
        missing = list(range(len(states), len(expected)))
        if missing:
            text = "1 row was" if len(states) == 1 else f"{len(states)} rows were"
            text += f" saved for {counted(len(tokens), 'token')}"
            text += f", so {describe_rows(missing)} {'are' if missing[1:] else 'is'} missing"
            detail = None if len(states) else "no-rows"
            run.report(record, "missing-rows", text, rows=missing, detail=detail)
        if len(states):
            self._compare(record, tokens[: len(states)], states, expected[: len(states)], result)
            self._check_last_row_and_layer(record, tokens[: len(states)], states, result)
        if missing:
            result.mismatch_rows += missing
            result.max_abs_diff = result.max_abs_diff or None

    def _check_last_row_and_layer(
        self, record: RequestRecord, tokens: list[int], states: torch.Tensor, result: RequestResult
    ) -> None:
        """Summarize the last token's saved hidden states, and check those of the last layer.

        The sum and mean of the last token's values go in `result`. The run's conditions record
        whether the case saves the embedding (layer id 0), the last layer's output (id N) or
        neither. If id N is saved, it must reproduce the model's logits.
        """
        model, run = self._model, self._run
        last_row = states[-1].double()
        result.last_row_sum, result.last_row_mean = map(_finite, (last_row.sum(), last_row.mean()))
        if self._layers[0] > 0 and self._layers[-1] < model.num_layers:
            run.reach("inner-ids-alone", record)
        if self._layers[0] == 0:
            run.reach("embedding-id", record)
        if self._layers[-1] == model.num_layers:
            run.reach("final-id", record)
            self._check_final_state(record, tokens, states[:, -1])

    def _compare(
        self,
        record: RequestRecord,
        tokens: list[int],
        states: torch.Tensor,
        expected: torch.Tensor,
        result: RequestResult,
    ) -> None:
        """Compare a request's saved hidden states with the expected ones, within the tolerance.

        Store the largest errors and the wrong rows and layers in `result`. Add findings to the run
        that say what the wrong rows hold instead.
        """
        model, run = self._model_of(record), self._run
        if not model.tolerance and _is_bitwise_equal(expected, states):
            result.max_abs_diff = 0.0
            return
        saved, wanted = states.float(), expected.float()
        errors = (saved - wanted).abs_().amax(dim=2)
        wrong = model.differs(saved, wanted)
        result.max_abs_diff = _finite(torch.where(wrong, errors, 0).max())
        result.mismatch_rows = wrong.any(dim=1).nonzero().flatten().tolist()
        result.wrong_layers = [self._layers[at] for at in wrong.any(dim=0).nonzero().flatten()]
        if result.mismatch_rows:
            for finding in self._explainer_for(model).wrong_rows(record, tokens, states, wrong):
                finding.detail = finding.detail or self._end_layer_detail(result.wrong_layers)
                run.findings.append(finding)
        if model.tolerance:
            result.raw_abs_diff = _finite(errors.max())
            if model.is_relative:
                result.relative_diff = _finite(model.distance(states, expected).max())
            result.column_layers = self._explainer_for(model).column_layers(tokens, states)
            legend = " (None means that no layer matches)" if None in result.column_layers else ""
            run.note(
                f"The requested layer ids are {self._layers}, and the saved hidden states match "
                f"layer ids {result.column_layers}{legend}."
            )

    def _end_layer_detail(self, wrong_layers: list[int]) -> Detail | None:
        """Return a label for a finding whose only wrong layer id is 0 or N, and otherwise None.

        The label is "embedding-only" for id 0, the embedding, and "final-only" for id N, the last
        layer's output. Real models capture these two with separate code, so they can fail on their
        own. The weightless test models have no such code, and always get None.
        """
        if not self._model.has_real_layers:
            return None
        if wrong_layers == [0]:
            return "embedding-only"
        return "final-only" if wrong_layers == [self._model.num_layers] else None

    def _check_final_state(
        self, record: RequestRecord, tokens: list[int], final: torch.Tensor
    ) -> None:
        """Check that a trainer could recompute the model's logits from the saved hidden states.

        `final` is the saved output of the last layer. The final norm and lm_head must turn it into
        the logits of `tokens`, within the model's tolerance.
        """
        if (error := self._model.error_in_logits_from(final, tokens)) is None:
            return
        if error <= self._model.tolerance:
            self._run.note(
                "Check passed: applying the final norm and lm_head to the last layer's saved "
                "hidden states reproduces the model's logits."
            )
        else:
            text = (
                "applying the final norm and lm_head to the last layer's saved hidden states does "
                f"not reproduce the model's logits (the largest difference is {error:.3g})"
            )
            self._run.report(record, "wrong-logits", text)
