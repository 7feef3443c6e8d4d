"""Logs the inputs, logits and draft tokens of vLLM's drafter, per request and drafting step."""

import inspect
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from ...cases import Drafts
from ...cases.drafters import RECIPES
from ...formats.events import Draft, Drafted, DraftInput
from ...virtual_gpu import around
from ..compat.drafting import Proposer, VerifiedRequest
from .recorded_launches import Entry, TensorRecorder

Pass = dict[str, Tensor]
"""Copies of the inputs, outputs and logits of one forward pass of the drafter, by label."""
Choose = Callable[[VerifiedRequest, list[int]], list[int]]


class DraftObserver:
    """Emits a `Drafted` event, with the drafter's inputs and logits, per request and step."""

    def __init__(
        self,
        proposer: Proposer,
        drafts: Drafts,
        emit: Callable[[Drafted], None],
        choose: Choose = lambda request, own: own,
    ) -> None:
        """Attach to a drafter. `choose` may replace its drafts before vLLM verifies them."""
        self._proposer, self._drafts, self._emit, self._choose = proposer, drafts, emit, choose
        self._recorder = TensorRecorder()
        if drafts.drafter in RECIPES and "architectures" not in drafts.config:
            proposer.require_class(drafts.drafter)
        if proposer.model and proposer.is_first_rank:
            self._record_model(proposer.model)
        proposer.around_drafting_step(self._drafting_step)

    def _record_model(self, model: Any) -> None:
        """Wrap the drafter's model so that its inputs, outputs and logits are recorded."""
        note, signature = self._recorder.note, inspect.signature(model.forward)

        @around(type(model), "__call__")  # Not `forward`, which may be compiled.
        def call(run: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
            if module is not model:
                return run(module, *args, **kwargs)
            given = kwargs or signature.bind(*args).arguments
            note("positions", given["positions"])
            note("tokens", given.get("input_ids"))
            note("states", given.get("hidden_states"))
            note("slots", self._proposer.slots())
            output = run(module, *args, **kwargs)
            note("output", output[0] if isinstance(output, tuple) else output)
            return output

        @around(model, "compute_logits", optional=self._drafts.method == "dspark")
        def logits(compute: Any, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            note("chosen", states)
            note("logits", computed := compute(states, *args, **kwargs))
            return computed

        @around(model, "combine_hidden_states", optional=True)
        def combine(run: Any, states: Tensor) -> Tensor:
            note("fed", states)
            return run(states)

        if self._drafts.method == "dspark":
            return self._proposer.when_a_draft_is_sampled(lambda each: note("one-draft", each))
        for head in self._proposer.heads():
            head.register_forward_pre_hook(lambda _, given: note("read", given[1]))

    def _drafting_step(
        self, batch: list[VerifiedRequest], draft: Callable[[], list[list[int]]]
    ) -> list[list[int]]:
        """Call `draft` to run the drafter on `batch`, and emit a `Drafted` event per request.

        Return the draft tokens for vLLM to verify, after the `choose` callback has replaced any.
        """
        self._recorder.start()
        own = draft()
        entries = self._recorder.stop()
        if self._proposer.is_first_rank:
            passes, fed = _passes(entries), _fed(entries, batch)
            for at, request in enumerate(batch):
                self._emit(self._drafted(request, self._rows(at, passes), own[at], fed))
        chosen = [self._choose(request, own[at]) for at, request in enumerate(batch)]
        return chosen + own[len(batch) :]

    def _rows(self, at: int, passes: list[Pass]) -> list[tuple[Pass, int]]:
        """Return (forward pass, logits row) for each draft of the request at batch index `at`."""
        count = self._drafts.tokens
        if self._drafts.is_parallel:
            return [(each, at * count + depth) for each in passes for depth in range(count)]
        return [(each, at) for each in passes]

    def _drafted(
        self,
        request: VerifiedRequest,
        rows: list[tuple[Pass, int]],
        own: list[int],
        fed: Tensor | None,
    ) -> Drafted:
        """Build the event that holds one request's drafter inputs, logits and draft tokens.

        `rows` gives the forward pass and logits row of each draft, and `own` the tokens that the
        drafter proposed. `fed` holds the target model's hidden states that the drafter received for
        the whole batch.
        """
        kept = request.rows - request.rejected
        context = []
        if rows and self._drafts.method in ("eagle", "eagle3", "mtp"):
            last = _source_of(*rows[0])
            span = range(last + 1 - kept, last + 1) if last is not None else ()
            context = [_input(rows[0][0], row) for row in span]
        if self._drafts.is_fed_layers:
            states = [] if fed is None else fed[request.row : request.row + kept].tolist()
        else:
            states = [each.state for each in context]
        return Drafted(
            batch=self._proposer.batch,
            request=request.name,
            drafter=self._proposer.name,
            has_module_per_draft=self._proposer.has_module_per_draft,
            start=request.start,
            end=request.start + kept,
            accepted=max(request.sampled - 1, 0),
            rejected=request.rejected,
            fed=states,
            context=[each.changed(state=[]) for each in context],
            drafts=[*map(_draft, rows, takewhile(_is_a_token, own))] if request.sampled else [],
        )


def _is_a_token(draft: int) -> bool:
    """Return True unless `draft` is negative. vLLM uses -1 for a draft that it will not verify."""
    return draft >= 0


def _passes(entries: list[Entry]) -> list[Pass]:
    """Group copies of the drafter's tensors by forward pass, and drop passes without logits.

    Each entry labelled "positions" starts a new pass. Logits that were computed one draft at a time
    are interleaved, so that the rows of one request are adjacent.
    """
    passes: list[Pass] = []
    for label, values, _ in entries:
        if label == "positions":
            passes.append({})
        if passes:
            passes[-1][label] = values
    if passes and (steps := [each.values for each in entries if each.label == "one-draft"]):
        passes[-1]["logits"] = torch.stack(steps, dim=1).flatten(0, 1)
    return [each for each in passes if "logits" in each]


def _fed(entries: list[Entry], batch: list[VerifiedRequest]) -> Tensor | None:
    """Return the hidden states fed to the drafter, one row per row of the target model's batch.

    The rows may have been recorded in several parts. A part from a CUDA graph replay holds the
    batch's first rows even if it was recorded last, so it is put first. Return None if the parts in
    `entries` do not cover the whole batch.
    """
    parts = [each for each in entries if each.label == "fed"]
    parts.sort(key=lambda each: not each.is_replayed)
    has_all = sum(len(each.values) for each in parts) >= sum(each.rows for each in batch)
    return torch.cat([each.values for each in parts]) if has_all else None


def _source_of(recorded: Pass, row: int) -> int | None:
    """Return the index of the drafter's input row that produced row `row` of a pass's logits.

    It is found by matching the state that the logits were computed from against the pass's outputs.
    Return None unless exactly one output row matches.
    """
    if "chosen" not in recorded:
        return None
    matches = (recorded["output"] == recorded["chosen"][row]).all(dim=-1).nonzero()
    return int(matches[0]) if len(matches) == 1 else None


def _input(recorded: Pass, row: int) -> DraftInput:
    slots = recorded.get("slots", ())
    return DraftInput(
        token=int(recorded["tokens"][row]) if "tokens" in recorded else None,
        position=int(recorded["positions"][..., row].flatten()[0]),
        state=recorded["states"][row].tolist() if "states" in recorded else [],
        slot=int(slots[row]) if row < len(slots) else None,
    )


def _draft(place: tuple[Pass, int], token: int) -> Draft:
    recorded, row = place
    source = _source_of(recorded, row)
    return Draft(
        token=token,
        logits=recorded["logits"][row].tolist(),
        read=recorded["read"][row].tolist() if "read" in recorded else [],
        given=None if source is None else _input(recorded, source),
    )
