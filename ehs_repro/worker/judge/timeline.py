"""Replays the events logged inside vLLM, to collect request histories and findings in a `Run`.

Events from worker processes can arrive at any time, so each is processed together with the
scheduler output that caused it.
"""

from collections import defaultdict
from collections.abc import Sequence

from ...cases import Case
from ...formats import events as seen
from ...results import Finding
from .cache import CacheJudge
from .delivery import rewritten_files
from .leaks import retained, with_unfreed_blocks
from .metadata import judge_block_table, judge_logits, judge_metadata, judge_padding_mask
from .prefix_cache import PrefixCacheJudge
from .records import RequestRecord, Run
from .recurrent import judge_states
from .recurrent_metadata import judge_recurrent_metadata
from .schedule import ScheduleJudge
from .schedule_limits import LimitJudge
from .vllm_reader import reader_faults

_BATCH_EVENTS = (
    seen.Replayed,
    seen.CacheWritten,
    seen.StatesSeen,
    seen.Drafted,
    seen.MetadataBuilt,
)


class _EngineJudge:
    """Checks the scheduling, cache writes and recurrent states of one data-parallel rank."""

    def __init__(
        self, case: Case, run: Run, scheduler: seen.SchedulerBuilt, runners: list[seen.RunnerBuilt]
    ) -> None:
        self._run, self._scheduler = run, scheduler
        run.settings.update(scheduler.conditions, *(runner.conditions for runner in runners))
        if any(runner.pid != scheduler.pid for runner in runners):
            run.settings.add("own-process")
        self.schedule = ScheduleJudge(run, scheduler, runners[0])
        self._table_columns = runners[0].table_columns
        self.limits = LimitJudge(run, scheduler) if scheduler.limits else None
        self._prefix_cache = PrefixCacheJudge(case, run, scheduler)
        self._caches = {
            runner.rank: CacheJudge(run, scheduler, runner.cache_shape)
            for runner in runners
            if runner.cache_shape
        }

    def follow(self, scheduled: seen.Scheduled, effects: list[seen.Event]) -> None:
        """Process one scheduler output, and then the worker events that its batch caused."""
        holders = self.schedule.follow(scheduled)
        for holder in holders:
            holder.record.rank = scheduled.rank
        if self.limits:
            self.limits.follow(scheduled, holders)
        self._prefix_cache.after_schedule(holders)
        for cache in self._caches.values():
            cache.after_schedule(holders)
        if replayed := any(isinstance(event, seen.Replayed) for event in effects):
            self._run.reach("graph-replay")
            for holder in holders:
                if holder.end > holder.start:
                    self._run.reach("graph-replay", holder.record)
        for event in effects:
            if isinstance(event, seen.CacheWritten):
                self._caches[event.rank].after_write(event)
                self._note_padding(scheduled.rows, len(event.slots))
            elif isinstance(event, seen.StatesSeen):
                judge_states(self._run, event, holders, 1 + self._scheduler.draft_tokens, replayed)
            elif isinstance(event, seen.Drafted):
                self._note_drafting_step(event)
            elif isinstance(event, seen.MetadataBuilt) and self._has_plain_block_table(event):
                judge_block_table(self._run, event, self._scheduler.groups, holders)

    def _has_plain_block_table(self, batch: seen.MetadataBuilt) -> bool:
        """Return True if the batch's block table should repeat the scheduler's block ids.

        It does not if a recurrent layer moves its state between blocks, or if the model runner
        splits each block for an attention kernel, which makes the rows longer.
        """
        is_hybrid = any(group.is_recurrent for group in self._scheduler.groups)
        return not is_hybrid and all(len(row) in self._table_columns for row in batch.block_table)

    def _note_drafting_step(self, event: seen.Drafted) -> None:
        """Store one step of the drafter in its request's history, to be checked after the run.

        The KV-cache slots that the request holds are stored with it. The run's test conditions
        record whether vLLM accepted all, some or none of the request's previous drafts.
        """
        if not (record := self._run.find(event.request)):
            return
        held = [
            range(block * group.block_size, (block + 1) * group.block_size)
            for group, blocks in zip(self._scheduler.groups, record.blocks, strict=False)
            for block in blocks
            if block
        ]
        record.drafting_steps.append((event, held))
        self._run.drafter = event.drafter
        if event.accepted:
            self._run.reach("drafts-mixed" if event.rejected else "drafts-accepted", record)
        elif event.rejected:
            self._run.reach("drafts-rejected", record)

    def _note_padding(self, rows: int, padded: int) -> None:
        """Note the condition "cross-rank-padding" if a batch was padded beyond its CUDA graph size.

        `rows` and `padded` are the batch's sizes before and after padding. The only reason for such
        padding is to match another data-parallel rank.
        """
        own = min((size for size in self._scheduler.graph_sizes if size >= rows), default=rows)
        if padded > own and self._run.has_data_ranks:
            self._run.reach("cross-rank-padding")

    def idle(self, write: seen.CacheWritten) -> None:
        """Record the hidden-state cache write of a dummy batch, which an idle rank runs."""
        self._caches[write.rank].after_dummy_write(write)


def _engines(case: Case, run: Run, events: Sequence[seen.Event]) -> dict[int, _EngineJudge]:
    """Return an event checker for each data-parallel rank whose startup was logged, by rank."""
    schedulers = {e.engine: e for e in events if isinstance(e, seen.SchedulerBuilt)}
    runners = {e.rank: e for e in events if isinstance(e, seen.RunnerBuilt)}.values()
    return {
        engine: _EngineJudge(case, run, scheduler, own)
        for engine, scheduler in schedulers.items()
        if (own := [runner for runner in runners if runner.engine == engine])
    }


def _deadlock(stacks: dict[str, list[str]]) -> Finding:
    waits = [
        f" Rank {rank} is waiting at {', called from '.join(stack[:3])}."
        for rank, stack in stacks.items()
    ]
    return Finding(kind="hang", message="vLLM is deadlocked." + "".join(waits), stacks=stacks)


def _race(event: seen.Raced) -> Finding:
    return Finding(
        kind="stream-race",
        message=event.message,
        source=event.source,
        earlier_source=event.earlier_source,
        detail=event.detail,
        stream=event.stream,
        rank=event.rank,
        other_order="not-played",
    )


def follow(case: Case, events: Sequence[seen.Event]) -> Run:
    """Replay a run's events, and return each request's history and the findings so far.

    These findings, such as hangs and stream races, need no saved files.
    """
    run = Run(captured=seen.last(seen.Captured, events), has_data_ranks=case.size_of("data") > 1)
    effects: dict[tuple[int, int | None], list[seen.Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, _BATCH_EVENTS) and not getattr(event, "is_dummy", False):
            effects[event.engine, event.batch].append(event)
    engines = _engines(case, run, events)
    races: list[Finding] = []
    for event in events:
        engine = engines.get(event.engine)
        match event:
            case seen.Added():
                spec = case.requests[event.index]
                run.by_name[event.request] = RequestRecord(
                    event.index,
                    spec,
                    event.prompt,
                    event.request,
                    event.completion,
                    event.adapter_load,
                    event.stop_token,
                )
            case seen.Aborted():
                record = run.by_name[event.request]
                record.aborted = True
                run.reach("abort-running" if record.first_step >= 0 else "abort-queued", record)
                if engine:
                    engine.schedule.note_abort(record)
            case seen.Answered():
                record = run.by_name[event.request]
                record.output += event.tokens
                record.logprobs += event.logprobs
                if event.finish_reason:
                    record.finish_reason = event.finish_reason
                    record.stop_reason = event.stop_reason
            case seen.CodePathsTaken() if "AllReduceFusionPass" in event.compiler_passes:
                run.settings.add("fused-all-reduce")
            case seen.PromptScored():
                run.by_name[event.request].prompt_logprobs = event.logprobs
            case seen.Scheduled() if engine:
                engine.follow(event, effects[event.engine, event.batch])
                # A server emits no `Stepped` events, so count its batches instead.
                if case.uses_server and event.batch is not None:
                    run.step += 1
            case seen.CacheWritten(is_dummy=True) if engine:
                engine.idle(event)
            case seen.Raced():
                races.append(_race(event))
            case seen.Deadlocked():
                run.findings.append(_deadlock(event.stacks))
            case seen.Reached():
                run.reach(event.condition, run.find(event.request))
            case seen.Stepped():
                run.step += 1
            case seen.MetadataBuilt():
                judge_metadata(run, event)
            case seen.DummyScheduled() if engine and engine.limits:
                engine.limits.follow_dummy(event.query_lens)
            case seen.LogitsPlaced():
                judge_logits(run, event)
            case seen.PaddingMarked():
                judge_padding_mask(run, event)
            case seen.RecurrentMetadataBuilt():
                judge_recurrent_metadata(run, event)
            case seen.ReaderChecked():
                run.findings += reader_faults(event)
            case seen.Retained():
                run.findings += retained(event.amounts)
            case seen.Stalled():
                outcome = (
                    "produced no output, which is more steps than the requests have tokens"
                    if event.is_recomputing
                    else "computed no tokens"
                )
                text = (
                    "The engine is stuck: requests are waiting, but "
                    f"{event.steps} steps in a row {outcome}."
                )
                hang = Finding(kind="hang", message=text, step=run.step)
                run.findings.append(with_unfreed_blocks(hang, run, events))
    run.findings += rewritten_files(events)
    # Sort the races, because the order in which threads report them varies between runs.
    run.findings += sorted(races, key=lambda race: (race.rank, race.message))
    return run
