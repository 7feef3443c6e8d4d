"""Replaces the drafter's tokens with correct or wrong ones, to control how many vLLM accepts.

The drafter has random weights, so vLLM would otherwise accept none of its drafts. The drafter's own
logits and tokens are logged before the replacement, and those are what is checked.
"""

import json
from collections import Counter
from pathlib import Path

from ...cases import Drafts
from ...formats.protocol import RIGHT_DRAFTS_FILE
from ..compat.drafting import VerifiedRequest


class RightDrafts:
    """Overwrites draft tokens so that vLLM accepts a planned number of them in each step.

    The process that submits the requests writes the plan to a JSON file in `directory`.
    """

    def __init__(self, directory: Path, drafts: Drafts) -> None:
        self._path, self._drafts = directory / RIGHT_DRAFTS_FILE, drafts
        self._plan: dict[str, tuple[list[int], list[int]]] = {}
        """For each request: its correct tokens, and how many drafts to make right in each step."""
        self._steps_taken: Counter[str] = Counter()

    def choose(self, request: VerifiedRequest, own: list[int]) -> list[int]:
        """Return the drafts to verify: the planned number of correct tokens, then wrong ones.

        `own` holds the tokens that the drafter proposed. They are returned unchanged if the request
        has no plan or sampled no token in this step.
        """
        if request.name not in self._plan and self._path.exists():
            self._plan = json.loads(self._path.read_text())
        if not request.sampled or request.name not in self._plan:
            return own
        tokens, right_counts = self._plan[request.name]
        right = right_counts[self._steps_taken[request.name] % len(right_counts)]
        self._steps_taken[request.name] += 1
        chosen = [*own]
        if self._drafts.is_lookup:  # A lookup finds nothing in a random prompt, so pad.
            chosen = [max(token, 0) for token in own] + [0] * (self._drafts.tokens - len(own))
        first = request.start + request.rows - request.rejected + 1
        for depth, token in enumerate(tokens[first : first + len(chosen)]):
            if depth < right and chosen[depth] >= 0:
                chosen[depth] = token
            elif chosen[depth] == token:
                chosen[depth] = token ^ 1
        return chosen
