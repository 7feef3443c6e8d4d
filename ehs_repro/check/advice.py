"""What to do about an unsafe server: flags and fixes, which are then tried together."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from ..catalog import records
from ..catalog.fixes import diff_of
from ..formats.search_results import Advice, Failure, Reported

Retry = Callable[[list[str], list[str]], list[Failure] | None]
"""From more flags and the bugs to fix, what still fails. None if the run has no verdict."""


@dataclass
class _Remedies:
    flags: dict[str, list[str]] = field(default_factory=dict)
    bugs: list[str] = field(default_factory=list)

    def add_fixes(self, failures: list[Failure]) -> bool:
        """Whether any is new."""
        names = dict.fromkeys(each.finding.bug for each in failures)
        new = [
            name for name in names if name and name not in self.bugs and diff_of(records.bug(name))
        ]
        self.bugs += new
        return bool(new)

    def add_flags(self, words: list[str]) -> None:
        for word in words:
            if word.startswith("--"):
                values = self.flags[word] = []
            else:
                values.append(word)

    @property
    def words(self) -> list[str]:
        return [word for flag, values in self.flags.items() for word in (flag, *values)]


def advise(
    arguments: list[str], python: str, harmful: list[Reported], retry: Retry
) -> Advice | None:
    """One bug may hide another, so what a run with the remedies finds gets its fix too."""
    remedies = _Remedies()
    for each in harmful:
        if each.avoid:
            remedies.add_flags(each.avoid)
        else:
            remedies.add_fixes([each.failure])
    found = [each.failure for each in harmful]
    left = retry(remedies.words, remedies.bugs) if remedies.flags or remedies.bugs else found
    if left is None and remedies.flags:  # They may not go with the server's real sizes.
        remedies.flags = {}
        remedies.add_fixes(found)
        left = retry([], remedies.bugs) if remedies.bugs else found
    while left and remedies.add_fixes(left):
        left = retry(remedies.words, remedies.bugs)
    if not (remedies.flags or remedies.bugs):
        return None
    fix = ["ehs-repro", "fix", *remedies.bugs, "--python", python, "--apply"]
    return Advice(
        serve=shlex.join(["vllm", "serve", *arguments, *remedies.words]),
        fix=shlex.join(fix) if remedies.bugs else None,
        is_confirmed=left == [],
        remaining=[*dict.fromkeys(f.finding.bug or f.finding.message for f in left or ())],
    )
