"""Goes through the events in the order of their causes, and notes what each one shows."""

from collections import defaultdict
from collections.abc import Sequence

from ... import events as seen
from ...cases import Case
from ...results import Finding
from .cache import CacheJudge
from .records import RequestRecord, Run
from .recurrent import judge_states
from .schedule import ScheduleJudge

_OF_A_BATCH = (seen.Replayed, seen.CacheWritten, seen.StatesSeen)


class _EngineJudge:
    def __init__(self, run: Run, scheduler: seen.SchedulerBuilt, runner: seen.RunnerBuilt) -> None:
        self._run, self._whole_group = run, 1 + scheduler.draft_tokens
        self.schedule = ScheduleJudge(run, scheduler, runner)
        self._cache = runner.cache_shape and CacheJudge(run, scheduler, runner.cache_shape)

    def follow(self, scheduled: seen.Scheduled, effects: list[seen.Event]) -> None:
        holders = self.schedule.follow(scheduled)
        if self._cache:
            self._cache.after_schedule(holders)
        if replayed := any(isinstance(event, seen.Replayed) for event in effects):
            self._run.reach("graph-replay")
        for event in effects:
            if isinstance(event, seen.CacheWritten) and self._cache:
                self._cache.after_write(event)
            elif isinstance(event, seen.StatesSeen):
                judge_states(self._run, event, holders, self._whole_group, replayed)


def follow(case: Case, events: Sequence[seen.Event]) -> Run:
    run = Run(captured=seen.last(seen.Captured, events))
    effects: dict[int | None, list[seen.Event]] = defaultdict(list)
    for event in events:
        if isinstance(event, _OF_A_BATCH):
            effects[event.batch].append(event)
    scheduler, runner = seen.last(seen.SchedulerBuilt, events), seen.last(seen.RunnerBuilt, events)
    engine = scheduler and runner and _EngineJudge(run, scheduler, runner)
    for event in events:
        match event:
            case seen.Added():
                spec = case.requests[event.index]
                run.by_name[event.request] = RequestRecord(event.index, spec, event.prompt)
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
                record.finished = event.finished
            case seen.Scheduled() if engine:
                engine.follow(event, effects[event.batch])
            case seen.Reached():
                run.reach(event.condition, run.find(event.request))
            case seen.Stepped():
                run.step += 1
            case seen.Stalled():
                text = f"Requests are waiting, but {event.steps} steps in a row computed nothing."
                run.findings.append(Finding(kind="hang", message=text, step=run.step))
    return run
