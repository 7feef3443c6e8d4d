"""Checks the inputs and logits of a speculative-decoding drafter.

There are three checks, which the code calls oracles. "invariant" compares the logits with those of
the same drafter run on one request in eager mode. "parity" checks that the inputs and logits are
the ones that the drafter would have in training. "lossless" requires that drafting leaves the
generated tokens and logprobs unchanged, which `oracle.py` checks.

The expected tokens, positions and hidden states come only from the model and the requests' tokens.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...cases import Case
from ...formats.events import Draft, Drafted
from ...results import Detail, DraftOracle, Finding, Kind
from ..models.base import Model, model_for_request
from .records import RequestRecord, Run

_ORACLE_OF: dict[Kind, DraftOracle] = {
    "wrong-tokens": "lossless",
    "wrong-logits": "lossless",
    "wrong-prompt-logprobs": "lossless",
    "unstable-drafts": "invariant",
    "wrong-drafter-input": "parity",
    "wrong-drafts": "parity",
}


class _Fault(NamedTuple):
    """What is wrong with one draft. `text` becomes part of the finding's message."""

    depth: int
    """The index of the draft within its drafting step, from 0."""
    text: str
    detail: Detail | None = None
    misread: str | None = None


def oracles_of(run: Run) -> dict[DraftOracle, Literal["right", "wrong"]]:
    """Return "right" or "wrong" for each drafter check that had something to compare.

    The checks are "lossless" (drafting does not change the output), "invariant" (batching and CUDA
    graphs do not change the drafts) and "parity" (the drafter computes what it did in training).
    """
    wrong = {_ORACLE_OF.get(finding.kind) for finding in run.findings}
    applied = [each for each in dict.fromkeys(_ORACLE_OF.values()) if each in run.oracles]
    return {each: "wrong" if each in wrong else "right" for each in applied}


def logit_error(got: Tensor, right: Tensor) -> float:
    """Return norm(got - right) / norm(right), after subtracting each logit vector's own mean.

    The error is infinite if `got` and `right` disagree on which tokens have a finite logit.
    """
    if not torch.equal(got.isfinite(), possible := right.isfinite()):
        return torch.inf
    got, right = (each[possible] - each[possible].mean() for each in (got, right))
    return float((got - right).norm() / right.norm())


class DraftJudge:
    """Checks the drafter's inputs and logits, adding at most one finding per kind and request."""

    def __init__(self, case: Case, model: Model, run: Run) -> None:
        assert model.drafter
        self._case, self._model, self._run, self._drafter = case, model, run, model.drafter
        self._drafts, self._ids = model.drafter.drafts, model.drafter.ids

    def judge(self) -> None:
        for record in self._run.requests:
            if record.finished and record.drafting_steps:
                self._run.oracles.add("lossless")
            tokens = record.prompt + record.output
            if len(tokens) - 1 > (self._drafts.max_model_len or len(tokens)):
                self._run.reach("past-drafters-limit", record)
            for drafted, held in () if self._drafts.is_lookup else record.drafting_steps:
                if drafted.end < len(tokens):  # Async scheduling can run past the last token.
                    self._judge_step(record, tokens, drafted, held)

    def _judge_step(
        self, record: RequestRecord, sequence: list[int], drafted: Drafted, held: list[range]
    ) -> None:
        """Check one drafting step's inputs and logits, and add findings to the run.

        The logits are compared with those of the request run alone in eager mode, which in turn are
        compared with the training implementation's. `sequence` is the request's prompt plus its
        output, and `held` lists the request's cache slots.
        """
        drafts = self._within_the_limit(drafted)
        tokens = sequence[: drafted.end + 1]
        model = model_for_request(self._model, record.spec)
        misfed = next(self._wrong_inputs(model, sequence, drafted, drafts), None)
        self._report(record, drafted, "wrong-drafter-input", misfed)
        # The engine that runs each request alone gets no adapters or images.
        has_reference = (
            drafts and model.has_comparable_drafts and record.spec.depends_only_on_tokens
        )
        reference = self._drafter.reference_step(tokens) if has_reference else None
        if not (reference and reference.drafts):
            return
        self._run.oracles.add("invariant")
        unstable = self._compare_with_single_request(drafts, reference.drafts, held, misfed)
        self._report(record, drafted, "unstable-drafts", unstable)
        if not any(each.kind == "wrong-drafter-input" for each in self._run.findings):
            self._report(
                record, drafted, "wrong-drafts", self._compare_with_training(sequence, reference)
            )

    def _within_the_limit(self, drafted: Drafted) -> list[Draft]:
        """Return this step's draft tokens that fit within both models' `max_model_len`.

        The two models are the target model and the drafter. Only those drafts can be verified.
        Drafts made in parallel attend to each other, so none is returned unless all of them fit.
        """
        limit = min(self._case.max_model_len, self._drafts.max_model_len or torch.inf)
        room = max(int(limit) - drafted.end - 1, 0)
        is_cut = self._drafts.is_parallel and room < len(drafted.drafts)
        return [] if is_cut else drafted.drafts[:room]

    def _report(
        self, record: RequestRecord, drafted: Drafted, kind: Kind, fault: _Fault | None
    ) -> None:
        findings = self._run.findings
        if fault is None or any((f.kind, f.request) == (kind, record.index) for f in findings):
            return
        position, depth = drafted.end + 1 + fault.depth, fault.depth + 1
        message = f"request {record.index}, draft for position {position} (depth {depth})"
        findings.append(
            Finding(
                kind=kind,
                message=f"{message}: {fault.text}.",
                request=record.index,
                position=position,
                depth=depth,
                detail=fault.detail,
                misread=fault.misread,
            )
        )

    def _differs(self, got: list[float], right: list[float] | Tensor) -> bool:
        actual, expected = torch.tensor(got), torch.as_tensor(right)
        return actual.shape != expected.shape or bool(self._model.differs(actual, expected))

    def _wrong_inputs(
        self, model: Model, tokens: list[int], drafted: Drafted, drafts: list[Draft]
    ) -> Iterator[_Fault]:
        """Yield a fault for each wrong token, position or hidden state in the drafter's input.

        EAGLE and MTP pair the hidden state of each position with the token of the next position.
        """
        if drafted.fed and (fault := self._wrong_states(model, tokens, drafted)):
            yield fault
        is_fed_back = drafted.context and not self._drafts.is_parallel
        later = [each.given for each in drafts[1:]] if is_fed_back else []
        right = [*tokens[drafted.start + 1 : drafted.end + 1], *(each.token for each in drafts)]
        for position, given, token in zip(
            range(drafted.start, len(tokens) + len(later)),
            [*drafted.context, *later],
            right,
            strict=False,
        ):
            depth = max(position + 1 - drafted.end, 0)
            if given and given.token not in (None, token):
                text = f"the drafter got token {given.token} at position {position}, not {token}"
                yield _Fault(depth, text, "token")
            position_id = position - depth if drafted.has_module_per_draft else position
            if given and given.position != position_id:
                text = (
                    f"the drafter's input for position {position} has position id {given.position}"
                )
                yield _Fault(depth, text, "position")
        for depth, given in enumerate(later if self._drafter.carries_normed else (), 1):
            if given and self._differs(given.state, drafts[depth - 1].read):
                text = (
                    "the drafter's input hidden state should be its output for the previous draft "
                    "token after the final norm, but is not"
                )
                yield _Fault(depth, text, "carried-state")

    def _wrong_states(self, model: Model, tokens: list[int], drafted: Drafted) -> _Fault | None:
        """Return a fault if the drafter did not receive the target model's hidden states.

        The states that it received in the step `drafted` are compared, within the model's
        tolerance, with those expected for `tokens`. They must be of the layer ids that the
        drafter's config names or, for a drafter that takes only the last layer's output, of that
        layer.
        """
        rows = slice(drafted.start, drafted.end)
        if not self._drafts.is_fed_layers:
            final = model.states(tokens[:-1], [model.num_layers])[:, 0]
            # A model with several residual streams passes on all of them. `final` is their mean.
            streams = torch.tensor(drafted.fed).unflatten(-1, (-1, final.shape[-1]))
            is_normed = self._drafter.is_fed_normed and streams.shape[1] == 1
            if (right := model.normed(final) if is_normed else final) is None:
                return None
            self._run.oracles.add("parity")
            wrong = model.differs(streams.mean(1), right[rows]).nonzero()
            if not len(wrong):
                return None
            position = drafted.start + int(wrong[0])
            text = (
                f"the drafter's input at position {position} is not the target model's final "
                "hidden state"
            )
            return _Fault(0, text, "hidden-state")
        self._run.oracles.add("parity")
        every = model.states(tokens[:-1], [*range(model.num_layers + 1)])[rows]
        fed = torch.tensor(drafted.fed).unflatten(-1, (-1, every.shape[-1]))
        holds = [_id_of(model, column, every) for column in fed.unbind(1)]
        if self._ids is None and None not in holds:
            self._ids = [each for each in holds if each is not None]
            self._run.note(
                f"The drafter's config names no layer ids, so vLLM guessed them. It feeds the "
                f"drafter layers {holds} of the scaled-down model's {model.num_layers} layers."
            )
        if holds == self._ids:
            return None
        if None not in holds:
            text = f"the drafter is fed the layer ids {holds}, but its config names {self._ids}"
            return _Fault(0, text, "hidden-state", "layer-ids")
        column = holds.index(None)
        text = (
            f"from position {drafted.start} on, the drafter's input hidden state number {column} "
            "(from 0, one per requested layer) matches no layer of the target model"
        )
        return _Fault(0, text, "hidden-state")

    def _compare_with_single_request(
        self, drafts: list[Draft], reference: list[Draft], held: list[range], misfed: _Fault | None
    ) -> _Fault | None:
        """Compare each draft's logits with those of the same request run alone in eager mode.

        Return a fault for the first draft whose logits' relative error exceeds the model's
        tolerance, or whose token does not have its highest logit. Otherwise return None. A
        different token from matching logits is a tie, which is no fault. It ends the comparison
        if the later drafts depend on that token.

        `drafts` come from the engine under test, and `reference` from the run alone. The last two
        arguments only help to name a fault's likely reason: `held` lists the KV-cache slots that
        the request owns, and `misfed` is a wrong drafter input already found in this step, if any.
        """
        for depth, (draft, other) in enumerate(zip(drafts, reference, strict=False)):
            logits = torch.tensor(draft.logits)
            if logits[draft.token] != logits.max():
                text = f"the drafter proposed token {draft.token}, whose logit is not the highest"
                return _Fault(depth, text)
            error = logit_error(logits, torch.tensor(other.logits))
            if not error <= self._model.tolerance:
                difference = (
                    misfed
                    if misfed and misfed.depth <= depth
                    else self._differing_input(draft, other, held)
                )
                text = (
                    f"the drafter's logits have a relative error of {error:.2g} compared with the "
                    "same request run alone in eager mode"
                )
                return _Fault(
                    depth, f"{text}. The likely reason: {difference.text}", difference.detail
                )
            if draft.token != other.token and self._drafts.reads_earlier_drafts:
                break  # The logits were tied, so the later drafts may legitimately differ.
        return None

    def _differing_input(self, draft: Draft, other: Draft, held: list[range]) -> _Fault:
        """Return the likely reason why the logits of `draft` do not match those of `other`.

        `other` is the same draft from the request run alone in eager mode. The reason is a wrong
        input token, position, hidden state or KV-cache slot. `held` lists the slots that the
        request owns.
        """
        given, reference = draft.given, other.given
        if not (given and reference):
            return _Fault(0, "unknown, because the draft's input row could not be identified")
        if None not in (given.token, reference.token) and given.token != reference.token:
            text = f"the drafter received token {given.token}, not {reference.token}"
            return _Fault(0, text, "token")
        if given.position != reference.position:
            text = f"the drafter received position {given.position}, not {reference.position}"
            return _Fault(0, text, "position")
        if given.slot is not None and not any(given.slot in slots for slots in held):
            text = f"the drafter wrote to cache slot {given.slot}, which the request does not hold"
            return _Fault(0, text, "cache-slot")
        if given.state and self._differs(given.state, reference.state):
            text = "the drafter received a different hidden state than when the request runs alone"
            return _Fault(0, text, "hidden-state")
        text = (
            "the drafter read a wrong KV-cache entry, since its other inputs are the same as when "
            "the request runs alone"
        )
        return _Fault(0, text, "cache-slot")

    def _compare_with_training(self, sequence: list[int], reference: Drafted) -> _Fault | None:
        """Compare vLLM's draft logits with those that the drafter's training code would compute.

        Return a fault if their relative error exceeds the model's tolerance. Return None if it does
        not, or if ehs-repro cannot compute the training logits. `reference` is the drafting step of
        the request run alone in eager mode, and `sequence` is the request's prompt plus its output.
        """
        if not self._ids:
            return None
        states = self._model.states(sequence[:-1], self._ids)[: reference.end].flatten(1)
        given = states, sequence[: reference.end + 1], [draft.token for draft in reference.drafts]
        if (trained := self._drafter.trained_logits(*given)) is None:
            return None
        if not (wrong := self._first_wrong(reference.drafts, trained)):
            return None
        depth, error = wrong
        if error == torch.inf:
            text = (
                "the token ids that have a finite draft logit are not the ones in the drafter's "
                "vocabulary map (d2t)"
            )
            return _Fault(depth, text)
        text = (
            f"the drafter's logits have a relative error of {error:.2g} compared with its training "
            "implementation on the same inputs"
        )
        for words, logits in self._drafter.misread_logits(*given).items():
            if not self._first_wrong(reference.drafts, logits):
                text += f". They match a drafter configured with {words}"
                return _Fault(depth, text, misread=words)
        return _Fault(depth, text)

    def _first_wrong(self, drafts: list[Draft], right: Tensor) -> tuple[int, float] | None:
        """Return (index, relative error) of the first draft whose logits are wrong, or None.

        `right` holds each draft's expected logits. An error within the model's tolerance is
        allowed.
        """
        errors = map(logit_error, torch.tensor([draft.logits for draft in drafts]), right)
        return next(
            ((at, e) for at, e in enumerate(errors) if not e <= self._model.tolerance), None
        )


def _id_of(model: Model, column: Tensor, every: Tensor) -> int | None:
    """Return the layer id whose hidden states equal `column` within the tolerance, or None.

    `column` is [tokens, hidden]. `every` holds the expected states of all layer ids, as [tokens,
    ids, hidden].
    """
    fitting = (~model.differs(column[:, None], every)).all(dim=0).nonzero()
    return int(fitting[0]) if len(fitting) else None
