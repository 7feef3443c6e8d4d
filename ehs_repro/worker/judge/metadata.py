"""Checks the description of a batch that vLLM gives to its attention backends.

Compiled kernels trust this metadata. If it is wrong, they can read or write out of bounds on a GPU,
even when a small model on the virtual GPU still computes the right values.
"""

import itertools
import math
from collections.abc import Iterator

from ...formats.events import CacheGroup, LogitsPlaced, MetadataBuilt, PaddingMarked
from .records import Holder, Run


def _wrong_offsets(batch: MetadataBuilt, query_lens: list[int]) -> Iterator[str]:
    """Yield a description of each fault in the offsets at which the batch's requests start."""
    starts = batch.query_start_loc
    if starts != batch.query_start_loc_cpu:
        yield f"query_start_loc is {starts} on the GPU, but {batch.query_start_loc_cpu} on the CPU"
    if starts[0] or min(query_lens, default=0) < 0 or starts[-1] > batch.num_actual_tokens:
        yield f"query_start_loc is {starts}, but must rise from 0 to {batch.num_actual_tokens}"
    if not len(query_lens) == len(batch.seq_lens) == batch.num_reqs:
        yield (
            f"num_reqs is {batch.num_reqs}, but query_start_loc has {len(starts)} entries and "
            f"seq_lens has {len(batch.seq_lens)}"
        )


def _wrong_lengths(batch: MetadataBuilt, query_lens: list[int]) -> Iterator[str]:
    """Yield a description of each fault in the batch's sequence lengths and their limits."""
    lengths, bounds = batch.seq_lens, batch.seq_lens_cpu_upper_bound
    if any(length < query for length, query in zip(lengths, query_lens, strict=False)):
        yield f"seq_lens is {lengths}, which is less than the query lengths {query_lens}"
    if bounds and (len(bounds) != len(lengths) or any(map(int.__gt__, lengths, bounds))):
        yield f"seq_lens is {lengths}, but seq_lens_cpu_upper_bound is {bounds}"
    if (longest := max(query_lens, default=0)) > batch.max_query_len:
        yield f"max_query_len is {batch.max_query_len}, but a query has {longest} tokens"
    if (longest := max(lengths, default=0)) > batch.max_seq_len:
        yield f"max_seq_len is {batch.max_seq_len}, but a sequence has {longest} tokens"


def _live_padding(batch: MetadataBuilt, query_lens: list[int]) -> Iterator[str]:
    """Yield a description of each way in which padding refers to the KV cache.

    Every request and token of a dummy batch counts as padding.
    """
    for query, length, row in zip(query_lens, batch.seq_lens, batch.block_table, strict=False):
        if length and not query:
            yield f"a padding request has the sequence length {length}"
        if (block := max(row)) > 0 and (batch.is_dummy or not query):
            yield f"a padding request's row of the block table holds block {block}"
    # A drafter shares this buffer, and may pad a batch that the target model did not.
    if block := batch.highest_block_past_batch:
        yield f"a row of the block table after the batch still holds block {block}"
    real_tokens = 0 if batch.is_dummy else batch.query_start_loc[-1]
    if (slot := max(batch.slot_mapping[real_tokens:], default=-1)) >= 0:
        yield f"a padding token is mapped to cache slot {slot}, and not to -1"


def judge_metadata(run: Run, batch: MetadataBuilt) -> None:
    """Add a finding to `run` if a batch's attention metadata is inconsistent."""
    query_lens = [end - start for start, end in itertools.pairwise(batch.query_start_loc)]
    is_long_dummy = batch.is_dummy and max(batch.seq_lens, default=0) > batch.max_seq_len
    for check in (_wrong_offsets, _wrong_lengths, _live_padding):
        if problem := next(check(batch, query_lens), None):
            which = "a dummy batch" if batch.is_dummy else f"step {run.step}"
            text = f"In the attention metadata of {which}, {problem}."
            run.report_once("bad-metadata", text, detail="long-dummy" if is_long_dummy else None)


def _repeats_blocks(row: list[int], positions: range, group: CacheGroup, blocks: list[int]) -> bool:
    """Return True if a row has these blocks. Those before the positions' window may be null."""
    size = group.block_size
    outside = max(positions.start - group.window, 0) // size if group.window else 0
    pairs = zip(row[: math.ceil(positions.stop / size)], blocks, strict=False)
    return all(
        given == own or (not given and at < outside) for at, (given, own) in enumerate(pairs)
    )


def judge_block_table(
    run: Run, batch: MetadataBuilt, groups: list[CacheGroup], holders: list[Holder]
) -> None:
    """Add a finding to `run` if a row of the block table has a freed block, or lacks a held one.

    A kernel may load a block before the sliding window, as part of a tile. It masks those tokens,
    but a NaN that another request wrote there still reaches the output. The metadata names neither
    its cache group nor its requests, so a row may match any request's blocks in any group.
    """
    held = [
        (group, blocks)
        for holder in holders
        for group, blocks in zip(groups, holder.record.blocks, strict=False)
    ]
    offsets = itertools.pairwise(batch.query_start_loc)
    for (start, end), length, row in zip(offsets, batch.seq_lens, batch.block_table, strict=False):
        positions = range(length - (end - start), length)
        if not any(_repeats_blocks(row, positions, group, blocks) for group, blocks in held):
            text = f"the block table has the row {row}, which does not list any request's blocks"
            run.report_once("bad-metadata", f"In step {run.step}, {text}.")


def _misplaced_logits(batch: LogitsPlaced) -> str | None:
    offsets, rows = batch.cu_num_logits, batch.logits_indices
    if offsets != batch.cu_num_logits_np:
        return f"cu_num_logits is {offsets} on the GPU, but {batch.cu_num_logits_np} on the CPU"
    if len(offsets) != batch.num_reqs + 1 or (offsets[0], offsets[-1]) != (0, len(rows)):
        return f"cu_num_logits is {offsets}, for {batch.num_reqs} requests and {len(rows)} logits"
    pairs = zip(itertools.pairwise(offsets), batch.query_start_loc[1:], strict=False)
    last_rows = [row for (first, last), end in pairs for row in range(end - (last - first), end)]
    if rows != last_rows:
        return f"logits_indices is {rows}, but the requests' last rows are {last_rows}"
    return None


def judge_logits(run: Run, batch: LogitsPlaced) -> None:
    """Add a finding to `run` unless each request's logits are those of its last rows.

    The virtual GPU does not sample from a dummy batch, so a fault there shows in no other way.
    """
    if problem := _misplaced_logits(batch):
        run.report_once("bad-metadata", f"In the model runner's input batch, {problem}.")


def judge_padding_mask(run: Run, batch: PaddingMarked) -> None:
    """Add a finding to `run` if a real token is marked as padding, which MoE layers skip."""
    if marked := sum(batch.is_padding[: batch.real_tokens]):
        text = f"is_padding marks {marked} of the batch's {batch.real_tokens} real tokens"
        run.report_once("bad-metadata", f"In step {run.step}, {text}.")
