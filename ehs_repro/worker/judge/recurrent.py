"""The invariants of recurrent layers: group sizes, starting states and padding's indices."""

from ...formats.events import StatesSeen
from ..models.recurrent import COUNTERS
from .records import Holder, RequestRecord, Run


def judge_states(
    run: Run, seen: StatesSeen, holders: list[Holder], whole_group: int, replayed: bool
) -> None:
    computing = [holder for holder in holders if holder.end > holder.start]
    real_rows = sum(holder.end - holder.start for holder in computing)
    if seen.consumed:
        _check_groups(run, seen.groups, whole_group, replayed and len(seen.tokens) > real_rows)
        _check_states(run, seen, holders, real_rows)
    if seen.indices:
        _check_indices(run, seen, computing, replayed)


def _check_groups(run: Run, groups: list[int], whole: int, padded: bool) -> None:
    while groups and groups[-1] == 0:  # Rows of graph padding.
        groups = groups[:-1]
    if groups and padded:
        run.reach("padded-replay")
    for size in groups:
        if not 1 <= size <= whole:
            message = f"Step {run.step} gave GDN a group of {size} tokens, not 1 to {whole}."
            run.report_once("bad-group", message)
        elif size < whole:
            if padded:
                run.reach("padded-short-group")
            batch = "a padded batch" if padded else "an unpadded batch"
            run.note(
                f"Step {run.step} gave GDN a short group: {size} of {whole} tokens, in {batch}."
            )


def _check_states(run: Run, seen: StatesSeen, holders: list[Holder], real_rows: int) -> None:
    rows = list(zip(seen.tokens, seen.positions, seen.consumed, strict=False))
    for token, position, consumed in rows[:real_rows]:
        if not COUNTERS[seen.kind].agrees(consumed, position + 1):
            record = _owner(holders, token, position)
            who = f"request {record.index}" if record else "a request"
            message = (
                f"{who}, position {position}: step {run.step} started from "
                f"a recurrent state that has consumed {consumed - 1} tokens, not {position}."
            )
            run.report_once("stale-state", message, record, rows=[position])


def _owner(holders: list[Holder], token: int, position: int) -> RequestRecord | None:
    there = [holder.record for holder in holders if holder.settled <= position < holder.end]
    by_token = [record for record in there if token in record.prompt[position : position + 1]]
    by_token += [record for record in there if token == record.prompt[-1]]
    return next(iter(by_token + there), None)


def _check_indices(run: Run, seen: StatesSeen, computing: list[Holder], replayed: bool) -> None:
    held = {block for holder in computing for own in holder.record.blocks for block in own if block}
    real, padding = seen.indices[: len(computing)], seen.indices[len(computing) :]
    where = f"{seen.kind}, step {run.step}"
    if padding and replayed:
        run.reach("padded-replay")
        run.note(f"{seen.kind} replayed {len(real)} decodes with padding state indices {padding}.")
    # With block indices, a row is a whole block table, whose first entry may be long freed.
    if not any(seen.block_indices.values()) and len(held.intersection(real)) < len(real):
        run.report_once("stale-index", f"{where}: state indices {real} are not the batch's own.")
    if any(index > 0 for index in padding):
        run.report_once("stale-index", f"{where}: padding rows keep state indices {padding}.")
    for name, indices in seen.block_indices.items():
        if any(stale := indices[len(computing) :]):
            run.report_once("stale-index", f"{where}: padding rows keep {name} {stale}.")
