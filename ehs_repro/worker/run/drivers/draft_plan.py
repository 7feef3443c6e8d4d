"""Writes the file that says which draft tokens the harness replaces with correct ones.

A drafter with random weights would otherwise never have a draft accepted.
"""

import json
from pathlib import Path

from ....cases import Case
from ....formats.protocol import RIGHT_DRAFTS_FILE
from ...models.base import Model
from .expected_outputs import Call


def write_plan(directory: Path, case: Case, model: Model, calls: list[Call]) -> None:
    """Write each sequence's correct tokens, and how many drafts to make correct at each step.

    The counts are the request's `right_drafts`. By default, successive steps get all, none and half
    of their drafts correct. The tokens and counts go in a file in `directory`, because the drafter
    may run in a process that started before the requests were known.
    """
    assert case.drafts
    default_counts = [case.drafts.tokens, 0, max(case.drafts.tokens // 2, 1)]
    plan = {
        expected.name: (
            model.prompt_with_output(expected.prompt, call.request, case.max_model_len),
            call.request.right_drafts or default_counts,
        )
        for call in calls
        for expected in call.outputs
    }
    (directory / RIGHT_DRAFTS_FILE).write_text(json.dumps(plan))
