"""Watches the scheduler: who holds which blocks, and which edges each step reaches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ...results import Finding
from ..compat import releases
from ..judge.records import RequestRecord, Run


@dataclass(frozen=True)
class Span:
    """One request that holds blocks. This step computes its positions from start to end."""

    played: RequestRecord
    blocks: tuple[list[int], ...]
    start: int
    end: int
    settled: int
    """Positions below this are final. Later ones may hold drafts, to be written again."""
    is_new: bool
    """Whether these blocks were given in this step, at admission or after a preemption."""


class ScheduleWatcher:
    def __init__(self, engine: Any) -> None:
        self.run = Run([])
        self.spans: list[Span] = []
        self.real_rows = 0
        self.replayed = False
        self.listeners: list[Callable[[], None]] = []
        self._config = engine.vllm_config
        self._scheduler = releases.scheduler_of(engine)
        self._capacities = releases.table_capacities(releases.runner_of(engine))
        self.groups = self._scheduler.kv_cache_config.kv_cache_groups
        speculation = self._config.speculative_config
        self.group_size = 1 + (speculation.num_speculative_tokens if speculation else 0)
        self._holders: set[RequestRecord] = set()
        self._used: dict[int, int] = {}
        """By block, the cache group that had it last."""
        self._watch_schedule()
        self._watch_replays()

    def _watch_schedule(self) -> None:
        schedule = self._scheduler.schedule

        def watched(*args: Any, **kwargs: Any) -> Any:
            output = schedule(*args, **kwargs)
            self._observe(output)
            for listener in self.listeners:
                listener()
            return output

        self._scheduler.schedule = watched

    def _watch_replays(self) -> None:
        replay = torch.cuda.CUDAGraph.replay

        def passing_through(graph: Any) -> None:
            self.replayed = True
            self.run.reach("graph-replay")
            replay(graph)

        torch.cuda.CUDAGraph.replay = passing_through

    def end_step(self) -> bool:
        computed = self.real_rows > 0
        self.real_rows, self.replayed = 0, False
        return computed

    def _observe(self, output: Any) -> None:
        self.real_rows = output.total_num_scheduled_tokens
        self.spans = self._spans(output.num_scheduled_tokens)
        for engine_id in output.preempted_req_ids or ():
            self.run.reach("preemption", self.run.find(engine_id))
        self._holders = {span.played for span in self.spans}
        scheduled = [span for span in self.spans if span.end > span.start]
        joined = any(not span.is_new for span in scheduled)
        for span in scheduled:
            self._note_admission(span, joined)
            self._note_progress(span)
            self._check_table_width(span)
        if scheduled:
            self._note_batch()

    def _spans(self, scheduled: dict[str, int]) -> list[Span]:
        spans = []
        for engine_id, request in self._scheduler.requests.items():
            if not (engine_id in scheduled or request.num_computed_tokens):
                continue
            played = self.run.find(engine_id)
            blocks = self._scheduler.kv_cache_manager.get_block_ids(engine_id)
            if played and any(blocks):
                end = request.num_computed_tokens  # Scheduling has already advanced it.
                start = end - scheduled.get(engine_id, 0)
                # An asynchronous scheduler counts drafts that may yet be rejected.
                settled = min(start, max(len(played.prompt), request.num_tokens - 1))
                spans.append(Span(played, blocks, start, end, settled, played not in self._holders))
        return spans

    def _note_admission(self, span: Span, joined: bool) -> None:
        played = span.played
        played.last_step = self.run.step
        if played.first_step < 0:
            played.first_step = self.run.step
        if span.is_new and span.start:
            self.run.reach("prefix-hit", played)
        elif span.is_new and any(block in self._used for group in span.blocks for block in group):
            self.run.reach("block-reuse", played)
        if span.is_new and joined:
            self.run.reach("late-arrival", played)
        for group, blocks in enumerate(span.blocks):
            if span.is_new and span.end == 1:
                self.run.reach("one-token-prompt", played)
                # A block that attention had last may have been zeroed, and holds no old state.
                if "mixer" in self.groups[group].layer_names[0] and group in map(
                    self._used.get, blocks
                ):
                    self.run.reach("one-token-in-used-state", played)
            self._used.update((block, group) for block in blocks if block)

    def _note_progress(self, span: Span) -> None:
        played, limit = span.played, self._config.model_config.max_model_len
        block_size = self._config.cache_config.block_size
        if span.end < len(played.prompt):
            self.run.reach("chunked-prefill", played)
        if span.is_new and len(played.prompt) % block_size in (0, 1, block_size - 1):
            self.run.reach("block-edge", played)
        if span.end >= limit - 1:
            self.run.reach("length-limit", played)
        if span.start >= len(played.prompt) and self.group_size > 1 and not span.is_new:
            if span.end - span.start < self.group_size and span.end >= limit - 1:
                self.run.reach("short-group", played)
            if span.end - span.start == 1:
                self.run.reach("draftless-step", played)

    def _note_batch(self) -> None:
        if not self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks():
            self.run.reach("full-cache")
        sizes = self._config.compilation_config.cudagraph_capture_sizes or ()
        if any(abs(self.real_rows - size) <= 1 for size in sizes if size > 4):
            self.run.reach("graph-edge")

    def _check_table_width(self, span: Span) -> None:
        lookahead = self._scheduler.num_lookahead_tokens
        for group, blocks, columns in zip(self.groups, span.blocks, self._capacities, strict=False):
            if span.end + lookahead > columns * releases.group_block_size(group):
                self.run.reach("lookahead-past-table", span.played)
            if len(blocks) > columns:
                index, step = span.played.index, self.run.step
                message = (
                    f"request {index} holds {len(blocks)} blocks at step {step}, "
                    f"but the runner's block table has {columns} columns."
                )
                self.run.report_once(
                    Finding(kind="block-table-overflow", message=message, request=index, step=step)
                )
