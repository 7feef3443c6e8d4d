"""Checks that each write to the hidden-state cache goes only to slots that its requests own."""

from collections import Counter
from collections.abc import Iterable, Iterator

from ...formats.events import CacheWritten, SchedulerBuilt
from ...formats.protocol import TRACE
from ...results import CacheMap, Holding, WriteCause
from .records import Damage, Holder, RequestRecord, Run


class CacheJudge:
    """Tracks which request owns each slot of one rank's cache, and records damaging writes."""

    def __init__(self, run: Run, scheduler: SchedulerBuilt, shape: tuple[int, int]) -> None:
        self._run = run
        self._group = next(at for at, group in enumerate(scheduler.groups) if group.holds_states)
        self._num_blocks, self._size = shape
        self._last_slot = self._num_blocks * self._size - 1
        self._holders: list[Holder] = []
        self._layout: CacheMap | None = None
        self._stray_writes: dict[int, Damage] = {}
        """For each slot whose last write stored a row that does not belong there, that write."""
        self._altered: set[int] = set()
        """The slots whose contents have changed since their last legitimate write."""
        self._filled_by: dict[int, tuple[RequestRecord, int]] = {}
        """For each block: the request that last got it to write, and its index in that request."""
        self._loading: set[RequestRecord] = set()
        """The requests whose prefix a connector loads, until their first write has been checked."""

    def _slots(self, holder: Holder, start: int, end: int) -> Iterator[tuple[int, int]]:
        """Yield (position, slot) for the request's positions in [start, end) that have a slot."""
        blocks, size = holder.record.blocks[self._group], self._size
        for position in range(start, min(end, len(blocks) * size)):
            yield position, blocks[position // size] * size + position % size

    def _positions(self, holder: Holder, slots: Iterable[int]) -> Iterator[tuple[int, int]]:
        """Yield (position, slot) for each of the given slots that the request holds."""
        blocks, size = holder.record.blocks[self._group], self._size
        places = {block: place for place, block in enumerate(blocks)}
        for slot in slots:
            if slot // size in places:
                yield places[slot // size] * size + slot % size, slot

    def after_schedule(self, holders: list[Holder]) -> None:
        """Mark the slots that each request has just received as unwritten.

        This cannot wait until the write, because vLLM may skip the write altogether.
        """
        self._holders = holders
        for holder in holders:
            record = holder.record
            if holder.is_new:  # Earlier positions are a prefix hit, and are already written.
                record.unwritten.clear()
                record.slots_given = self._end_of_prefix_hit(holder)
                if "offload-restored" in record.conditions:
                    self._loading.add(record)
            given = len(record.blocks[self._group]) * self._size
            record.unwritten.update(self._slots(holder, record.slots_given, given))
            first_new = record.slots_given // self._size
            for place, block in enumerate(record.blocks[self._group][first_new:], first_new):
                self._filled_by[block] = record, place
            record.slots_given = given
        self._remember_layout()

    def _end_of_prefix_hit(self, holder: Holder) -> int:
        """Return the position at which a newly scheduled request's prefix cache hit really ends.

        Up to there, its blocks already hold its tokens' hidden states. That can be past the first
        scheduled position. DeepSeek V4.1 recomputes the last window of a prefix hit to rebuild its
        sliding-window cache, and correctly stores none of those rows.
        """
        record, size, end = holder.record, self._size, holder.start
        for place in range(end // size, len(record.prompt) // size) if end else ():
            block, after = record.blocks[self._group][place : place + 1], (place + 1) * size
            owner, owner_place = self._filled_by.get(block[0] if block else -1, (record, -1))
            is_filled = owner_place == place and min(owner.unwritten, default=after) >= after
            if owner is record or not is_filled or owner.prompt[:after] != record.prompt[:after]:
                break
            end = after
        return end

    def after_write(self, write: CacheWritten) -> None:
        """Check one cache write against the step's schedule.

        Correctly written slots are marked as written. A slot that was wrongly overwritten is added
        to its request's `damage`, the map of faulty writes that findings cite. The write is also
        described in a line for --trace to print.
        """
        rows = sum(holder.end - holder.start for holder in self._holders)
        real, padding = Counter(write.slots[:rows]), write.slots[rows:]
        open_slots = [dict(self._slots(h, h.settled, h.end)) for h in self._holders]
        # A slot is claimed if its request may write it in this step and a real row maps to it.
        claimed = {
            slot
            for holder, slots in zip(self._holders, open_slots, strict=True)
            if holder.end > holder.start
            for slot in slots.values()
            if slot in real
        }
        self._note_stray_writes(write, claimed, real, padding)
        self._altered = self._altered.union(write.changed_slots) - claimed
        # A load changes slots without a cache write. The saved file shows whether it was right.
        for holder in (each for each in self._holders if each.record in self._loading):
            self._altered -= {slot for _, slot in self._slots(holder, 0, holder.start)}
            if holder.end > holder.start:
                self._loading.remove(holder.record)
        # Stores inside a kernel are invisible, so assume that they happened. The saved values are
        # still compared with the expected ones.
        written = claimed & write.stored.keys() if write.stored or write.left_blank else claimed
        for holder, slots in zip(self._holders, open_slots, strict=True):
            self._note_damage(holder, claimed, self._stray_writes.keys() & write.stored.keys())
            for position, slot in slots.items():
                if slot in written:
                    holder.record.unwritten.pop(position, None)
            if padding:
                self._note_padding(holder, claimed)
        self._trace(write, real, padding)

    def after_dummy_write(self, write: CacheWritten) -> None:
        """Record the hidden-state cache write of a dummy batch, which an idle rank runs.

        The batch has no real tokens, so every store counts as damage. A later prefix cache hit may
        read the damaged slots.
        """
        self._note_stray_writes(write, set(), Counter(), write.slots)
        self._altered.update(write.changed_slots)

    def _note_stray_writes(
        self, write: CacheWritten, claimed: set[int], real: Counter[int], padding: list[int]
    ) -> None:
        """Remember each slot in which this cache write stored a row that does not belong there.

        Such a row is a second row in a slot of `claimed`, the slots that should each get exactly
        one row, or any row in another slot. `real` counts the real tokens that map to each slot,
        and `padding` is the slot mapping of the padding rows. They show whether the misplaced row
        was padding.
        """
        for slot, count in write.stored.items():
            if not (extra := count - (slot in claimed)):
                self._stray_writes.pop(slot, None)
                continue
            cause: WriteCause = "double-write" if slot in claimed else "overwritten"
            if padding and count > real[slot]:
                cause, extra = "padding-write", count - real[slot]
            padding_slot = slot if slot in padding else next(iter(padding), None)
            self._stray_writes[slot] = Damage(
                slot,
                cause,
                self._run.step,
                extra,
                write.sources[slot],
                padding_slot,
                write.rank,
                write.is_dummy,
            )

    def _note_damage(self, holder: Holder, claimed: set[int], stray_slots: set[int]) -> None:
        """Record, in `holder.record.damage`, each slot of a request that was wrongly overwritten.

        There are two ways. Either an earlier step wrote the slot's final value, and the slot has
        since been changed or stored to. Or this write should store one row in the slot (it is in
        `claimed`), but stored more than one (it is in `stray_slots`).
        """
        record = holder.record
        for position, slot in self._positions(holder, sorted(stray_slots | self._altered)):
            raced = position < holder.end and slot in stray_slots and slot in claimed
            if raced or position < holder.settled:
                if not record.damage:
                    record.cache = self._layout
                unseen = Damage(slot, "overwritten", self._run.step)
                record.damage.setdefault(position, self._stray_writes.get(slot, unseen))

    def _note_padding(self, holder: Holder, claimed: set[int]) -> None:
        """Record the test conditions that a cache write with padding rows causes for one request.

        Padding rows have slot -1, so they may overwrite the cache's last slot. "padded-write" is
        always recorded. "padding-while-last-slot-live" is recorded if that slot holds the request's
        data, or receives it in this write (is in `claimed`). Neither condition is a fault by
        itself.
        """
        self._run.reach("padded-write", holder.record)
        for position, slot in self._positions(holder, [self._last_slot]):
            if position < (holder.end if slot in claimed else holder.settled):
                self._run.reach("padding-while-last-slot-live", holder.record)

    def _remember_layout(self) -> None:
        """Take a snapshot of which request holds which blocks, for reports to draw."""
        run = self._run
        holdings = [
            Holding.model_construct(
                request=holder.record.index,
                blocks=holder.record.blocks[self._group],
                tokens=holder.end,
            )
            for holder in self._holders
        ]
        self._layout = layout = CacheMap.model_construct(
            step=run.step, block_size=self._size, num_blocks=self._num_blocks, holdings=holdings
        )
        if run.cache is None or _tokens_held(layout) > _tokens_held(run.cache):
            run.cache = layout
        for holder in self._holders:
            # Keep the layout at the request's first damage, or else at its prefill.
            if holder.start < len(holder.record.prompt) and not holder.record.damage:
                holder.record.cache = layout

    def _trace(self, write: CacheWritten, real: Counter[int], padding: list[int]) -> None:
        """Add a line for --trace that shows how this write affected the cache's last slot.

        `real` counts the real rows that map to each slot, and `padding` is the slot mapping of the
        padding rows.
        """
        last = self._last_slot
        fields = {
            "step": self._run.step,
            "real_rows": real.total(),
            "padding_rows": len(padding),
            "last_slot": last,
            "real_rows_aimed": real[last] + real[-1],
            "padding_rows_aimed": padding.count(last) + padding.count(-1),
            "rows_stored": write.stored.get(last, 0),
            "sum_before": write.last_slot_sums[0],
            "sum_after": write.last_slot_sums[1],
        }
        self._run.trace.append(
            TRACE + " ".join(f"{name}={value}" for name, value in fields.items())
        )


def _tokens_held(layout: CacheMap) -> int:
    return sum(holding.tokens for holding in layout.holdings)
