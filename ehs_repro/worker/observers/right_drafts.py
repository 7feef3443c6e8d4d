"""Makes a real drafter's drafts right where the case says so. Seeded weights get none accepted.

The drafter's own logits and tokens are recorded first, and it is those that are judged.
"""

import json
from collections import Counter
from pathlib import Path

from ...cases import Drafts
from ...formats.protocol import RIGHT_DRAFTS_FILE
from ..compat.drafting import Verified


class RightDrafts:
    def __init__(self, directory: Path, drafts: Drafts) -> None:
        self._path, self._drafts = directory / RIGHT_DRAFTS_FILE, drafts
        self._plan: dict[str, tuple[list[int], list[int]]] = {}
        self._rounds: Counter[str] = Counter()

    def choose(self, request: Verified, own: list[int]) -> list[int]:
        if request.name not in self._plan and self._path.exists():
            self._plan = json.loads(self._path.read_text())
        if not request.sampled or request.name not in self._plan:
            return own
        tokens, in_turn = self._plan[request.name]
        right = in_turn[self._rounds[request.name] % len(in_turn)]
        self._rounds[request.name] += 1
        chosen = [*own]
        if self._drafts.method == "ngram":  # Random text has no match.
            chosen = [max(token, 0) for token in own] + [0] * (self._drafts.tokens - len(own))
        first = request.start + request.rows - request.rejected + 1
        for depth, token in enumerate(tokens[first : first + len(chosen)]):
            if depth < right and chosen[depth] >= 0:
                chosen[depth] = token
            elif chosen[depth] == token:
                chosen[depth] = token ^ 1
        return chosen
