"""Writes out the hidden states that vLLM saved for a prompt, or fed to a drafter for it.

`check --drafter` compares the two with each other. They are not compared with expected values,
because the model has its real number of layers, and the tolerances are set for a few.
"""

import json
from collections.abc import Sequence
from pathlib import Path

import torch

from ...formats.events import Drafted, Event
from ...formats.protocol import STATES_FILE, Job, new_result
from ...results import Result
from .records import Files


def _observed(events: Sequence[Event], files: Files) -> torch.Tensor | None:
    """Return the first request's states as [tokens, columns * hidden], or None if it has none."""
    for saved in files.by_name.values():
        if saved.tensors:
            return saved.tensors["hidden_states"].flatten(1).float()
    fed = (event.fed for event in events if isinstance(event, Drafted) and event.fed)
    return next(map(torch.tensor, fed), None)


def export_states(job: Job, events: Sequence[Event], files: Files) -> Result | None:
    """Write the job's STATES_FILE and return a pass, or return None if the run gave no states."""
    rows = _observed(events, files)
    if rows is None or len(rows) != job.case.requests[0].prompt_len or not rows.isfinite().all():
        return None
    Path(job.directory, STATES_FILE).write_text(json.dumps(rows.tolist()))
    return new_result(job, None, "")
