"""Checks what recurrent layers receive: tokens per request, starting states and state indices."""

from ...formats.events import StatesSeen
from ..models.recurrent import COUNTERS
from .records import Holder, RequestRecord, Run


def judge_states(
    run: Run, seen: StatesSeen, holders: list[Holder], whole_group: int, replayed: bool
) -> None:
    """Check one recurrent layer's token counts, starting states and state indices in one step.

    Findings are added to `run`. `holders` are the requests that hold cache blocks in the step.
    `whole_group` is the most tokens that a request can verify in one step: one plus the number of
    draft tokens. `replayed` says that the step replayed a CUDA graph.
    """
    computing = [holder for holder in holders if holder.end > holder.start]
    real_rows = sum(holder.end - holder.start for holder in computing)
    if seen.consumed:
        _check_groups(run, seen.groups, whole_group, replayed and len(seen.tokens) > real_rows)
        _check_states(run, seen, holders, real_rows)
    if seen.indices:
        _check_indices(run, seen, computing, replayed)


def _check_groups(run: Run, groups: list[int], whole: int, padded: bool) -> None:
    """Check how many tokens each request passed to a Gated DeltaNet layer to verify drafts.

    `groups` holds each request's count: its last token plus its drafts. `whole` is the count with a
    full set of drafts. A count outside 1 to `whole` is reported as a failure. A smaller count
    within that range is valid, and only adds an informational note to the result. `padded` says
    that the batch was padded for a CUDA graph.
    """
    while groups and groups[-1] == 0:  # Trailing empty groups are CUDA graph padding.
        groups = groups[:-1]
    if groups and padded:
        run.reach("padded-replay")
    for size in groups:
        if not 1 <= size <= whole:
            message = (
                f"Step {run.step} gave the Gated DeltaNet layer a speculative group of {size} "
                "tokens (one request's last token plus its drafts), but a group must have 1 to "
                f"{whole} tokens."
            )
            run.report_once("bad-group", message)
        elif size < whole:
            if padded:
                run.reach("padded-short-group")
            batch = "a padded batch" if padded else "an unpadded batch"
            run.note(
                f"In step {run.step}, a request's speculative tokens reached the Gated DeltaNet "
                f"layer as a short group: {size} of {whole} tokens, in {batch}. This is valid, and "
                "means that the request had fewer drafts than the maximum."
            )


def _check_states(run: Run, seen: StatesSeen, holders: list[Holder], real_rows: int) -> None:
    """Report a token whose recurrent state does not reflect exactly the tokens before it.

    The test model's recurrent layers output a count of the tokens that they have processed. Only
    the first `real_rows` rows are checked, because the rest are padding.
    """
    rows = list(zip(seen.tokens, seen.positions, seen.consumed, strict=False))
    for token, position, consumed in rows[:real_rows]:
        if not COUNTERS[seen.kind].agrees(consumed, position + 1):
            record = _owner(holders, token, position)
            who = f"request {record.index}" if record else "a request"
            message = (
                f"{who}, position {position}: step {run.step} started from the wrong recurrent "
                f"state. That state had consumed {consumed - 1} tokens, not {position} as the "
                "position requires."
            )
            run.report_once("stale-state", message, record, rows=[position])


def _owner(holders: list[Holder], token: int, position: int) -> RequestRecord | None:
    """Return the request that a batch row with this token and position most likely belongs to."""
    there = [holder.record for holder in holders if holder.settled <= position < holder.end]
    by_token = [record for record in there if token in record.prompt[position : position + 1]]
    by_token += [record for record in there if token == record.prompt[-1]]
    return next(iter(by_token + there), None)


def _check_indices(run: Run, seen: StatesSeen, computing: list[Holder], replayed: bool) -> None:
    """Check the state indices, which say where a recurrent layer finds each request's state.

    Report indices that do not match the cache blocks of the batch's requests (`computing`), and
    padding rows whose indices were not cleared. `replayed` says that the step replayed a CUDA
    graph.
    """
    held = {block for holder in computing for own in holder.record.blocks for block in own if block}
    real, padding = seen.indices[: len(computing)], seen.indices[len(computing) :]
    where = f"In step {run.step}, the {seen.kind} layer"
    if padding and replayed:
        run.reach("padded-replay")
        run.note(
            f"The {seen.kind} layer ran in a CUDA graph with {len(real)} decode requests. "
            f"The padding rows had the state indices {padding}, which is correct only if none is "
            "above 0."
        )
    # With block indices, each row is a whole block table, whose first block may have been freed.
    if not any(seen.block_indices.values()) and len(held.intersection(real)) < len(real):
        problem = f"the state indices {real}, which do not match the blocks of the batch's requests"
        run.report_once("stale-index", f"{where} received {problem}.")
    if any(index > 0 for index in padding):
        problem = f"padding rows whose state indices were not cleared: {padding}"
        run.report_once("stale-index", f"{where} received {problem}.")
    for name, indices in seen.block_indices.items():
        if any(stale := indices[len(computing) :]):
            problem = f"padding rows whose {name} was not cleared: {stale}"
            run.report_once("stale-index", f"{where} received {problem}.")
