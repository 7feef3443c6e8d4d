"""Writes down which of a real drafter's drafts the observers are to replace with right ones."""

import json
from pathlib import Path

from ....cases import Case
from ....formats.protocol import RIGHT_DRAFTS_FILE
from ...models.base import Model
from .expected_outputs import Call


def write_plan(directory: Path, case: Case, model: Model, calls: list[Call]) -> None:
    """In a file, as the drafter may be in a process that was started before the requests."""
    assert case.drafts
    in_turn = [case.drafts.tokens, 0, max(case.drafts.tokens // 2, 1)]
    plan = {
        ticket.name: (
            model.continued(ticket.prompt, call.request.max_tokens, case.max_model_len),
            call.request.right_drafts or in_turn,
        )
        for call in calls
        for ticket in call.tickets
    }
    (directory / RIGHT_DRAFTS_FILE).write_text(json.dumps(plan))
