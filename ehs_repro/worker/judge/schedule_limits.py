"""Checks each scheduler output against the limits in vLLM's configuration.

The model runner sizes its buffers by these limits, and trusts the scheduler to keep them.
"""

from collections.abc import Iterator

from ...formats.events import CacheGroup, Scheduled, SchedulerBuilt, Span
from .records import Holder, Run


def _over_budget(scheduler: SchedulerBuilt, lengths: list[int], is_dummy: bool) -> Iterator[str]:
    """Yield a description of each limit that a batch with these query lengths exceeds.

    A dummy batch has only to fit in the model runner's buffers.
    """
    limits = scheduler.limits
    assert limits
    with_drafting = sum(lengths) + limits.drafting_slots * len(lengths)
    # vLLM does not cut the chunk of a request that has the engine to itself.
    is_cut = len(lengths) > 1 and limits.long_prefill_token_threshold and not is_dummy
    for name, count, what in (
        ("max_num_seqs", len(lengths), "requests"),
        ("max_num_scheduled_tokens", 0 if is_dummy else sum(lengths), "tokens"),
        ("max_num_batched_tokens", with_drafting, "tokens with the drafter's extra inputs"),
        ("long_prefill_token_threshold", max(lengths) if is_cut else 0, "tokens of one request"),
    ):
        if count > (limit := getattr(limits, name)):
            yield f"the batch has {count} {what}, but {name} is {limit}"


def _wrong_tokens(scheduler: SchedulerBuilt, span: Span, holder: Holder) -> Iterator[str]:
    """Yield a description of each fault in the tokens that are scheduled for one request."""
    assert scheduler.limits
    if span.end >= scheduler.max_model_len:
        yield f"is computed up to token {span.end}, which leaves no room to sample another"
    drafts = span.end - span.start - 1 if span.start >= span.tokens - 1 else None
    if span.drafts == 0 or drafts not in (None, span.drafts or 0):
        listed = "no list of drafts" if span.drafts is None else f"a list of {span.drafts} drafts"
        yield f"has {span.end - span.start} tokens scheduled, with {listed}"
    if span.end < len(holder.record.prompt) and not scheduler.limits.enable_chunked_prefill:
        yield "has only a part of its prompt scheduled, although chunked prefill is off"


def _token_blocks(
    scheduler: SchedulerBuilt, holder: Holder
) -> Iterator[tuple[CacheGroup, list[int]]]:
    """Yield each cache group that has a slot for every token, with the request's blocks in it."""
    for group, blocks in zip(scheduler.groups, holder.record.blocks, strict=False):
        if group.has_slot_per_token and not group.is_recurrent:
            yield group, blocks


def _wrong_blocks(
    scheduler: SchedulerBuilt, holder: Holder, processed: int, admitted_at: int
) -> Iterator[str]:
    """Yield a description of each cache group in which a request has too few blocks or too many.

    `processed` counts the request's tokens that no step in flight still computes. `admitted_at` is
    the position at which it started, after any prefix cache hit.
    """
    needed = min(holder.end + scheduler.lookahead, scheduler.max_model_len)
    for group, blocks in _token_blocks(scheduler, holder):
        if (slots := len(blocks) * group.block_size) < needed:
            yield f"has {slots} cache slots, but needs {needed} with the lookahead"
        outside = max(processed - group.window, 0) // group.block_size if group.window else 0
        if any(blocks[:outside]):
            yield "still holds a block that has left its sliding window"
        # A step in flight may still read these, and rejected drafts make the next step go back.
        first = max(holder.settled - group.window, admitted_at) // group.block_size
        if group.window and not all(blocks[first:]):
            yield f"has lost a block that the token at position {holder.settled} attends to"


def _has_spare_blocks(scheduler: SchedulerBuilt, holder: Holder) -> bool:
    """Return True if a request that has just been admitted holds a block that it does not need.

    vLLM offers a full block to the prefix cache as soon as it is allocated. A request whose prefix
    is still being loaded needs no lookahead, and a connector pairs its blocks with the loaded ones.
    """
    assert scheduler.limits
    needed = holder.end
    if holder.end > holder.start:
        hit_end = holder.start + scheduler.limits.prefix_replay_tokens
        needed = max(holder.end, hit_end) + scheduler.lookahead
    return any(
        (len(blocks) - 1) * group.block_size >= needed
        for group, blocks in _token_blocks(scheduler, holder)
    )


class LimitJudge:
    """Reports the first output of one scheduler that breaks a limit."""

    def __init__(self, run: Run, scheduler: SchedulerBuilt) -> None:
        self._run, self._scheduler = run, scheduler
        self._last_start: dict[str, int] = {}
        self._admitted_at: dict[str, int] = {}

    def _problems(self, event: Scheduled, holders: list[Holder]) -> Iterator[str]:
        for each in filter(None, map(self._run.find, event.preempted_with_images)):
            yield f"request {each.index} is preempted, but keeps its images in the encoder cache"
        for each in filter(None, map(self._run.find, event.wrongly_hashed)):
            yield f"request {each.index} has other block hashes than a prompt of the same tokens"
        for holder in holders:
            if holder.is_new and _has_spare_blocks(self._scheduler, holder):
                yield f"request {holder.record.index} is given more blocks than it needs"
        spans = [span for span in event.spans if span.end > span.start]
        yield from _over_budget(self._scheduler, [s.end - s.start for s in spans], is_dummy=False)
        by_record = {holder.record: holder for holder in holders}
        for span in spans:
            if not (record := self._run.find(span.request)):
                continue
            holder, last_start = by_record[record], self._last_start.get(span.request, 0)
            self._last_start[span.request] = holder.settled
            processed = 0 if holder.is_new else min(last_start, holder.settled)
            if holder.is_new or span.request not in self._admitted_at:
                self._admitted_at[span.request] = span.start
            for problem in (
                *_wrong_tokens(self._scheduler, span, holder),
                *_wrong_blocks(self._scheduler, holder, processed, self._admitted_at[span.request]),
            ):
                yield f"request {record.index} {problem}"

    def follow_dummy(self, query_lens: list[int]) -> None:
        """Check a scheduler output that the model runner made up."""
        if problem := next(_over_budget(self._scheduler, query_lens, is_dummy=True), None):
            self._run.report_once("bad-schedule", f"In a dummy run, {problem}.")
        if (longest := max(query_lens)) > (limit := self._scheduler.max_model_len):
            text = f"In a dummy run, a request has {longest} tokens, but max_model_len is {limit}."
            self._run.report_once("bad-schedule", text, detail="long-dummy")

    def follow(self, event: Scheduled, holders: list[Holder]) -> None:
        """Check one scheduler output. `holders` are the requests that hold cache blocks in it."""
        if problem := next(self._problems(event, holders), None):
            self._run.report_once("bad-schedule", f"In step {self._run.step}, {problem}.")
