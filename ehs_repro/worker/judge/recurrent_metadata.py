"""Checks that a recurrent backend's metadata describes the batch from which it was built.

The backend splits a batch among its prefill, decode and speculative kernels. Each kernel reads some
of this metadata, so a wrong field can go unnoticed until another kernel is selected.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...formats.events import RecurrentMetadataBuilt, StateRows
from .records import Run


class _Row(NamedTuple):
    """What a kernel is told about one request. A field is None if it is not told."""

    query_len: int | None
    has_initial_state: bool | None
    num_accepted_tokens: int | None

    def agrees_with(self, other: "_Row") -> bool:
        return all(None in pair or pair[0] == pair[1] for pair in zip(self, other, strict=True))

    def __str__(self) -> str:
        return ", ".join(f"{k} {v}" for k, v in self._asdict().items() if v is not None)


def _lengths(offsets: list[int]) -> list[int]:
    return [end - start for start, end in itertools.pairwise(offsets)]


def _real_requests(batch: RecurrentMetadataBuilt) -> Iterator[tuple[_Row, list[int]]]:
    """Yield each request of the batch that is not padding, with its row of the block table."""
    for index, query in enumerate(_lengths(batch.query_start_loc)):
        accepted = batch.num_accepted_tokens[index] if batch.num_accepted_tokens else None
        if query:
            yield _Row(query, batch.seq_lens[index] > query, accepted), batch.block_table[index]


def _wrong_rows(rows: StateRows, requests: list[tuple[_Row, list[int]]]) -> Iterator[str]:
    """Yield a description of each row that is neither one of the requests nor empty padding."""
    offsets, count = rows.query_start_loc, len(rows.state_indices)
    columns = (offsets and _lengths(offsets), rows.has_initial_state, rows.num_accepted_tokens)
    for field, column in zip(_Row._fields, columns, strict=True):
        if column is not None and len(column) != count:
            yield f"{rows.name} has {count} rows, but {field} is given for {len(column)}"
    if offsets and offsets[0]:
        yield f"the offsets for {rows.name} are {offsets}, but must start at 0"
    for index, state in enumerate(rows.state_indices):
        row = _Row._make(column and column[index] for column in columns)
        owners = [request for request, blocks in requests if state in blocks]
        if state <= 0 and row.query_len:
            yield f"row {index} of {rows.name} has no state, but its query_len is {row.query_len}"
        if state > 0 and not any(map(row.agrees_with, owners)):
            owner = f"that block's request has {owners[0]}" if owners else "no request holds it"
            yield f"row {index} of {rows.name} has block {state} with {row}, but {owner}"


def _problems(batch: RecurrentMetadataBuilt) -> Iterator[str]:
    requests = [*_real_requests(batch)]
    for rows in batch.rows:
        yield from _wrong_rows(rows, requests)
    states = {state for rows in batch.rows for state in rows.state_indices if state > 0}
    if len(states) != len(requests):
        yield f"the batch's {len(requests)} requests have the states in blocks {sorted(states)}"
    if batch.num_requests < len(requests):
        yield f"only {batch.num_requests} of the {len(requests)} requests are counted"
    if batch.num_tokens < batch.query_start_loc[-1]:
        yield f"only {batch.num_tokens} of the {batch.query_start_loc[-1]} tokens are counted"
    if batch.num_tokens > batch.num_actual_tokens:
        yield f"{batch.num_tokens} tokens are counted, but the batch has {batch.num_actual_tokens}"
    if batch.num_requests > len(batch.seq_lens):
        yield f"{batch.num_requests} requests are counted, but the batch has {len(batch.seq_lens)}"


def judge_recurrent_metadata(run: Run, batch: RecurrentMetadataBuilt) -> None:
    """Add a finding to `run` if a recurrent backend's metadata contradicts its batch."""
    if problem := next(_problems(batch), None):
        text = f"In the recurrent layers' metadata of step {run.step}, {problem}."
        run.report_once("bad-metadata", text)
