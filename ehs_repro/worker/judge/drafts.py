"""Holds a real drafter to itself alone, and to what it was trained on.

The right tokens, positions and states come from the model and the requests' own tokens.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...cases import Case
from ...formats.events import Draft, Drafted
from ...results import Detail, DraftOracle, Finding, Kind
from ..models.base import Model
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
    depth: int
    """Counted from 0."""
    text: str
    detail: Detail | None = None
    misread: str | None = None


def oracles_of(run: Run) -> dict[DraftOracle, Literal["right", "wrong"]]:
    wrong = {_ORACLE_OF.get(finding.kind) for finding in run.findings}
    applied = [each for each in dict.fromkeys(_ORACLE_OF.values()) if each in run.oracles]
    return {each: "wrong" if each in wrong else "right" for each in applied}


def logit_error(got: Tensor, right: Tensor) -> float:
    """As a share of the right ones' spread. It is infinite if they rule out other tokens."""
    if not torch.equal(got.isfinite(), possible := right.isfinite()):
        return torch.inf
    got, right = (each[possible] - each[possible].mean() for each in (got, right))
    return float((got - right).norm() / right.norm())


class DraftJudge:
    """It adds its findings to the run, one of each kind for a request."""

    def __init__(self, case: Case, model: Model, run: Run) -> None:
        assert model.drafter
        self._case, self._model, self._run, self._drafter = case, model, run, model.drafter
        self._drafts, self._ids = model.drafter.drafts, model.drafter.ids

    def judge(self) -> None:
        for record in self._run.requests:
            if record.finished and record.rounds:
                self._run.oracles.add("lossless")
            tokens = record.prompt + record.output
            if len(tokens) - 1 > (self._drafts.max_model_len or len(tokens)):
                self._run.reach("past-drafters-limit", record)
            for drafted, held in record.rounds if self._drafts.method != "ngram" else ():
                if drafted.end < len(tokens):  # An asynchronous scheduler runs past the end.
                    self._judge_round(record, tokens, drafted, held)

    def _judge_round(
        self, record: RequestRecord, whole: list[int], drafted: Drafted, held: list[range]
    ) -> None:
        drafts = self._within_the_limit(drafted)
        tokens = whole[: drafted.end + 1]
        misfed = next(self._wrong_inputs(whole, drafted, drafts), None)
        self._report(record, drafted, "wrong-drafter-input", misfed)
        alone = self._drafter.round_alone(tokens) if drafts else None
        if not (alone and alone.drafts):
            return
        self._run.oracles.add("invariant")
        unstable = self._unlike_alone(drafts, alone.drafts, held, misfed)
        self._report(record, drafted, "unstable-drafts", unstable)
        if not any(each.kind == "wrong-drafter-input" for each in self._run.findings):
            self._report(record, drafted, "wrong-drafts", self._unlike_training(whole, alone))

    def _within_the_limit(self, drafted: Drafted) -> list[Draft]:
        """Those that can be verified. The drafts of one pass see each other, so all have to be."""
        limit = min(self._case.max_model_len, self._drafts.max_model_len or torch.inf)
        room = max(int(limit) - drafted.end - 1, 0)
        is_cut = self._drafts.is_parallel and room < len(drafted.drafts)
        return [] if is_cut else drafted.drafts[:room]

    def _report(self, record: RequestRecord, of: Drafted, kind: Kind, fault: _Fault | None) -> None:
        findings = self._run.findings
        if fault is None or any((f.kind, f.request) == (kind, record.index) for f in findings):
            return
        position, depth = of.end + 1 + fault.depth, fault.depth + 1
        message = f"request {record.index}, draft for position {position} at depth {depth}"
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
        ours, theirs = torch.tensor(got), torch.as_tensor(right)
        return ours.shape != theirs.shape or bool(self._model.differs(ours, theirs))

    def _wrong_inputs(
        self, tokens: list[int], of: Drafted, drafts: list[Draft]
    ) -> Iterator[_Fault]:
        """EAGLE and MTP take the state of a position with the token of the next."""
        if of.fed and (fault := self._wrong_states(tokens, of)):
            yield fault
        is_fed_back = of.context and not self._drafts.is_parallel
        later = [each.given for each in drafts[1:]] if is_fed_back else []
        right = [*tokens[of.start + 1 : of.end + 1], *(each.token for each in drafts)]
        for position, given, token in zip(
            range(of.start, len(tokens) + len(later)), [*of.context, *later], right, strict=False
        ):
            depth = max(position + 1 - of.end, 0)
            if given and given.token not in (None, token):
                text = f"its row {position} is given token {given.token}, not {token}"
                yield _Fault(depth, text, "token")
            if given and given.position != position:
                text = f"its row {position} is given position {given.position}"
                yield _Fault(depth, text, "position")
        for depth, given in enumerate(later if self._drafter.carries_normed else (), 1):
            if given and self._differs(given.state, drafts[depth - 1].read):
                text = "its hidden state is not the last step's after the final norm"
                yield _Fault(depth, text, "carried-state")

    def _wrong_states(self, tokens: list[int], of: Drafted) -> _Fault | None:
        model, rows = self._model, slice(of.start, of.end)
        if not self._drafts.is_fed_layers:
            final = model.states(tokens[:-1], [model.num_layers])[:, 0]
            if (right := model.normed(final) if self._drafter.is_fed_normed else final) is None:
                return None
            self._run.oracles.add("parity")
            wrong = model.differs(torch.tensor(of.fed), right[rows]).nonzero()
            if not len(wrong):
                return None
            position = of.start + int(wrong[0])
            text = f"its hidden state for position {position} is not the target's final one"
            return _Fault(0, text, "hidden-state")
        self._run.oracles.add("parity")
        every = model.states(tokens[:-1], [*range(model.num_layers + 1)])[rows]
        fed = torch.tensor(of.fed).unflatten(-1, (-1, every.shape[-1]))
        holds = [_id_of(model, column, every) for column in fed.unbind(1)]
        if self._ids is None and None not in holds:
            self._ids = [each for each in holds if each is not None]
            self._run.note(
                f"The drafter's config names no layer ids, so vLLM guessed: it feeds {holds} "
                f"of the shrunk model's {model.num_layers} layers."
            )
        if holds == self._ids:
            return None
        if None not in holds:
            text = f"it is fed the ids {holds}, but its config names {self._ids}"
            return _Fault(0, text, "hidden-state", "layer-ids")
        column = holds.index(None)
        text = f"column {column} of its hidden states from position {of.start} is no id's"
        return _Fault(0, text, "hidden-state")

    def _unlike_alone(
        self, drafts: list[Draft], alone: list[Draft], held: list[range], misfed: _Fault | None
    ) -> _Fault | None:
        for depth, (draft, other) in enumerate(zip(drafts, alone, strict=False)):
            logits = torch.tensor(draft.logits)
            if logits[draft.token] != logits.max():
                return _Fault(
                    depth, f"it is token {draft.token}, which its logits do not put first"
                )
            error = logit_error(logits, torch.tensor(other.logits))
            if not error <= self._model.tolerance:
                is_misfed = misfed is not None and misfed.depth <= depth
                cause = (
                    misfed if misfed and is_misfed else self._differing_input(draft, other, held)
                )
                text = f"its logits are {error:.2g} from those of the same tokens alone and eager"
                return _Fault(depth, f"{text}; {cause.text}", cause.detail)
            if draft.token != other.token and not self._drafts.is_parallel:
                break  # A tie, after which they rightly differ.
        return None

    def _differing_input(self, draft: Draft, other: Draft, held: list[range]) -> _Fault:
        given, alone = draft.given, other.given
        if not (given and alone):
            return _Fault(0, "its row could not be told from another")
        if None not in (given.token, alone.token) and given.token != alone.token:
            return _Fault(0, f"it is given token {given.token}, not {alone.token}", "token")
        if given.position != alone.position:
            text = f"it is given position {given.position}, not {alone.position}"
            return _Fault(0, text, "position")
        if given.slot is not None and not any(given.slot in slots for slots in held):
            text = f"it is written to cache slot {given.slot}, which the request does not hold"
            return _Fault(0, text, "cache-slot")
        if given.state and self._differs(given.state, alone.state):
            return _Fault(0, "it is given another hidden state", "hidden-state")
        text = "its own inputs are the same, so a cache slot that it reads holds something else"
        return _Fault(0, text, "cache-slot")

    def _unlike_training(self, whole: list[int], alone: Drafted) -> _Fault | None:
        if not self._ids:
            return None
        states = self._model.states(whole[:-1], self._ids)[: alone.end].flatten(1)
        given = states, whole[: alone.end + 1], [draft.token for draft in alone.drafts]
        if (trained := self._drafter.trained_logits(*given)) is None:
            return None
        if not (wrong := self._first_wrong(alone.drafts, trained)):
            return None
        depth, error = wrong
        if error == torch.inf:
            return _Fault(depth, "its logits are for other tokens than its vocabulary map says")
        text = f"from the same inputs, its logits are {error:.2g} from its trainer's"
        for words, logits in self._drafter.misread_logits(*given).items():
            if not self._first_wrong(alone.drafts, logits):
                text += f". They are those of a drafter with {words}"
                return _Fault(depth, text, misread=words)
        return _Fault(depth, text)

    def _first_wrong(self, drafts: list[Draft], right: Tensor) -> tuple[int, float] | None:
        """Its depth and its error."""
        errors = map(logit_error, torch.tensor([draft.logits for draft in drafts]), right)
        return next(
            ((at, e) for at, e in enumerate(errors) if not e <= self._model.tolerance), None
        )


def _id_of(model: Model, column: Tensor, every: Tensor) -> int | None:
    """The id whose states the column holds in every row."""
    fitting = (~model.differs(column[:, None], every)).all(dim=0).nonzero()
    return int(fitting[0]) if len(fitting) else None
