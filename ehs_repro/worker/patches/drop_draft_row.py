"""Fault: skip the cache write of the second row in every batch of exactly two rows.

Such a batch occurs when one request verifies one draft token. The case `output-tokens` detects this
fault.
"""

from typing import Any

import torch

from ehs_repro.worker.planting import around_cache_write


@around_cache_write
def write_first_row(
    write: Any, rows: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor
) -> None:
    kept = 1 if len(rows) == 2 else len(rows)
    write(rows[:kept], cache, slots[:kept])
