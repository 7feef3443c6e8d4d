"""Detects conditions, such as preemption or a prefix cache hit, in the scheduler's outputs.

It also reports a request whose blocks do not fit in the model runner's block table.
"""

from ...formats.events import RunnerBuilt, Scheduled, SchedulerBuilt, Span
from .records import Holder, RequestRecord, Run

_LONG_PROMPT, _MANY_SEQUENCES, _PAST_16_BITS = 4096, 128, 65_536


class ScheduleJudge:
    """Follows one scheduler's outputs, to record which test conditions occurred in the run.

    A condition is a named situation, such as a preemption, that a case's `needs` list can require.
    A request whose blocks overflow the block table is reported as a finding.
    """

    def __init__(self, run: Run, scheduler: SchedulerBuilt, runner: RunnerBuilt) -> None:
        self._run, self._scheduler, self._columns = run, scheduler, runner.table_columns
        self._holding: set[RequestRecord] = set()
        self._computed_last: set[RequestRecord] = set()
        """The requests that the previous batch computed."""
        self._finished_a_prompt = False
        """Whether the previous batch finished the prefill of any request."""

    def follow(self, event: Scheduled) -> list[Holder]:
        """Process one scheduler output, and return the requests that hold cache blocks.

        This updates each request's progress, notes conditions such as preemption, and adds a
        finding if a request's blocks overflow the block table.
        """
        run = self._run
        held = [
            (self._holder(record, span), span)
            for span in event.spans
            if (record := run.find(span.request))
        ]
        self._holding = {holder.record for holder, _ in held}
        for name in event.preempted:
            run.reach("preemption", run.find(name))
        computing = [(holder, span) for holder, span in held if span.end > span.start]
        joined = any(not holder.is_new for holder, _ in computing)
        for holder, span in computing:
            record = holder.record
            if not holder.is_new and record not in self._computed_last:
                run.reach("missed-step", record)
            record.last_step, record.computed = run.step, span.end
            record.first_step = run.step if record.first_step < 0 else record.first_step
            if holder.is_new:
                self._note_admission(record, span, joined)
            self._note_progress(holder, span)
            self._check_table_width(holder)
        if computing:
            self._computed_last = {holder.record for holder, _ in computing}
            self._finished_a_prompt = any(
                h.start < len(h.record.prompt) <= h.end for h, _ in computing
            )
        room = self._scheduler.max_model_len - self._scheduler.draft_tokens
        if self._scheduler.draft_tokens and any(holder.end > room for holder, _ in computing):
            for holder, _ in computing:
                if holder.end <= room:
                    run.reach("beside-the-limit", holder.record)
        if len({h.record.spec.adapter.name for h, _ in computing if h.record.spec.adapter}) > 1:
            run.reach("several-adapters")
        if computing and not event.free_blocks:
            run.reach("full-cache")
        if len(computing) > _MANY_SEQUENCES:
            run.reach("many-sequences")
        sizes = [size for size in self._scheduler.graph_sizes if size > 4]
        if computing and any(abs(event.rows - size) <= 1 for size in sizes):
            run.reach("graph-edge")
        return [holder for holder, _ in held]

    def note_abort(self, record: RequestRecord) -> None:
        """Record how far a request had got when it was aborted, as a test condition of the run.

        The condition is "abort-decoding" after the first output token, and "abort-in-last-block"
        partway through the prefill of the prompt's last cache block. Nothing is recorded for an
        abort at any other point.
        """
        size = self._scheduler.block_size
        size = next((g.block_size for g in self._scheduler.groups if g.holds_states), size)
        last_block = (len(record.prompt) - 1) // size * size
        if record.output:
            self._run.reach("abort-decoding", record)
        elif last_block < record.computed < len(record.prompt):
            self._run.reach("abort-in-last-block", record)

    def _holder(self, record: RequestRecord, span: Span) -> Holder:
        record.blocks = span.blocks or record.blocks
        # An asynchronous scheduler counts drafts that may yet be rejected.
        settled = min(span.start, max(len(record.prompt), span.tokens - 1))
        return Holder(record, span.start, span.end, settled, record not in self._holding)

    def _note_admission(self, record: RequestRecord, span: Span, joined: bool) -> None:
        """Record the test conditions, such as a prefix cache hit, of a newly admitted request.

        A request is admitted when it is first scheduled, and again after a preemption. `joined`
        means that the batch also contains a request that was already running.
        """
        reach, size = self._run.reach, self._scheduler.block_size
        for condition in span.inputs:
            reach(condition, record)
        if record.adapter_load:
            reach("adapter-reloaded", record)
        if record.spec.n > 1:
            self._note_completions(record)
        if self._finished_a_prompt:
            reach("prefill-after-prefill", record)
        if span.start:
            reach("prefix-hit", record)
        elif any(span.last_groups):
            reach("block-reuse", record)
        if record.spec.repeats and 0 < record.spec.repeats.start <= span.start:
            reach("repeated-block", record)
        if joined:
            reach("late-arrival", record)
        if len(record.prompt) % size in (0, 1, size - 1):
            reach("block-edge", record)
        if max(record.prompt) > _PAST_16_BITS:
            reach("high-token-id", record)
        # A one-token prompt may be scheduled together with a draft, so `end` can exceed 1.
        if span.end == 1 or (span.start, len(record.prompt)) == (0, 1):
            reach("one-token-prompt", record)
            # A block last used for attention may have been zeroed, so it holds no old state.
            for index, last in enumerate(span.last_groups):
                if self._scheduler.groups[index].is_recurrent and index in last:
                    reach("one-token-in-used-state", record)

    def _note_completions(self, record: RequestRecord) -> None:
        """Record that a request with `n` > 1 has had at least two of its completions scheduled.

        If it has, each of its completions gets the test condition "several-completions".
        """
        own = [each for each in self._run.by_name.values() if each.index == record.index]
        if sum(each.first_step >= 0 for each in own) > 1:
            for each in own:
                self._run.reach("several-completions", each)

    def _note_progress(self, holder: Holder, span: Span) -> None:
        """Record the test conditions that follow from the positions a step computes for a request.

        Examples are chunked prefill, a decode step and reaching the length limit.
        """
        reach, record = self._run.reach, holder.record
        at_limit = holder.end >= self._scheduler.max_model_len - 1
        drafts, rows = self._scheduler.draft_tokens, holder.end - holder.start
        if holder.end < len(record.prompt):
            reach("chunked-prefill", record)
        elif holder.start < len(record.prompt) and span.blocks is None:
            reach("last-chunk-without-new-block", record)
        if 0 < self._scheduler.widest_window < min(holder.end, len(record.prompt)):
            reach("past-windows", record)
        if min(holder.end, len(record.prompt)) > _LONG_PROMPT:
            reach("long-prompt", record)
        if any(block > _PAST_16_BITS for blocks in span.blocks or () for block in blocks):
            reach("high-block", record)
        if at_limit:
            reach("length-limit", record)
        if holder.start < len(record.prompt) or holder.is_new:
            return
        reach("decode-step", record)
        if span.blocks is None:
            reach("decode-without-new-block", record)
        if rows <= drafts and at_limit:
            reach("short-group", record)
        if drafts and rows == 1:
            reach("draftless-step", record)

    def _check_table_width(self, holder: Holder) -> None:
        """Report a request that holds more blocks than fit in a row of the runner's block table.

        Also note the condition "lookahead-past-table" if its tokens plus lookahead would not fit.
        """
        record, groups = holder.record, self._scheduler.groups
        for group, blocks, columns in zip(groups, record.blocks, self._columns, strict=False):
            if holder.end + self._scheduler.lookahead > columns * group.block_size:
                self._run.reach("lookahead-past-table", record)
            if len(blocks) > columns:
                message = (
                    f"request {record.index} holds {len(blocks)} blocks at step {self._run.step}, "
                    f"but a row of the model runner's block table has room for only {columns}."
                )
                self._run.report_once("block-table-overflow", message, record)
