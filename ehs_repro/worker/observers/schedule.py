"""Reports which requests hold which cache blocks after each scheduler step."""

from ...formats.events import Scheduled, Span
from ..compat.hooks import Scheduler
from ..process import progress
from ..process.event_log import emit, set_event_origin


class ScheduleObserver:
    """Emits `SchedulerBuilt` once, and then a `Scheduled` event for each scheduler output."""

    def __init__(self, scheduler: Scheduler, with_invariants: bool) -> None:
        self._scheduler, self._with_invariants = scheduler, with_invariants
        self._held: dict[str, list[list[int]]] = {}
        self._last_group: dict[int, int] = {}
        set_event_origin(*scheduler.place)
        limits = scheduler.limits() if with_invariants else None
        emit(scheduler.describe().changed(limits=limits))
        scheduler.after_each_schedule(self._observe)

    def _observe(
        self, scheduled: dict[str, int], drafts: dict[str, int], preempted: list[str]
    ) -> None:
        spans, held = [], {}
        for name, blocks, end, tokens, inputs in self._scheduler.holders(scheduled):
            held[name] = blocks
            moved = blocks != self._held.get(name)
            spans.append(
                Span(
                    request=name,
                    start=end - scheduled.get(name, 0),
                    end=end,
                    tokens=tokens,
                    drafts=drafts.get(name),
                    blocks=blocks if moved else None,
                    last_groups=[] if name in self._held else [*map(self._groups_of, blocks)],
                    inputs=inputs,
                )
            )
            for group, own in enumerate(blocks if moved else ()):
                self._last_group.update((block, group) for block in own if block)
        if not (held or self._held):  # An idle server keeps calling the scheduler.
            return
        self._held = held
        batch = progress.count_batch() if any(scheduled.values()) else None
        free_blocks = self._scheduler.free_blocks()
        event = Scheduled(batch=batch, spans=spans, preempted=preempted, free_blocks=free_blocks)
        if self._with_invariants:
            event = event.changed(
                preempted_with_images=self._scheduler.holding_images(preempted),
                wrongly_hashed=self._scheduler.wrongly_hashed(),
            )
        emit(event)

    def _groups_of(self, blocks: list[int]) -> list[int]:
        """Return the indices of the KV cache groups that most recently held each of these blocks.

        The indices are sorted and distinct. A block that was never used contributes none.
        """
        return sorted({self._last_group[block] for block in blocks if block in self._last_group})
