"""Works out which `vllm serve` flags and source fixes `check` recommends after finding bugs.

The recommendations are tested together before they are printed.
"""

import shlex
from collections.abc import Callable
from dataclasses import dataclass, field

from ..catalog import records
from ..catalog.fixes import diff_of
from ..formats.search_results import Advice, Failure, Reported
from .command_line import CommandLine

Retry = Callable[[list[str], list[str]], list[Failure] | None]
"""Runs the check again with extra flags and with the named bugs fixed.

Returns the remaining failures, or None if that run has no verdict.
"""


@dataclass
class _Remedies:
    """The `vllm serve` flags to add and the known vLLM bugs to fix, collected so far."""

    flags: dict[str, list[str]] = field(default_factory=dict)
    bugs: list[str] = field(default_factory=list)

    def add_fixes(self, failures: list[Failure]) -> bool:
        """Add each failure's bug if it has a source fix, and return True if any bug was new."""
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
        """The flags and their values, as command-line arguments."""
        return [word for flag, values in self.flags.items() for word in (flag, *values)]


def advise(
    command: CommandLine, python: str, harmful: list[Reported], retry: Retry
) -> Advice | None:
    """Return the `vllm serve` and `ehs-repro fix` commands that avoid the `harmful` findings.

    Return None if no flag or fix applies. `command` is the user's `vllm serve` command, and
    `python` is the server's interpreter. `retry` runs the whole check again with all the flags and
    fixes. One bug can hide another, so any new bug in that run gets its fix added, and the run is
    repeated.
    """
    remedies = _Remedies()
    for each in harmful:
        if each.avoid:
            remedies.add_flags(each.avoid)
        else:
            remedies.add_fixes([each.failure])
    found = [each.failure for each in harmful]
    remaining = retry(remedies.words, remedies.bugs) if remedies.flags or remedies.bugs else found
    if remaining is None and remedies.flags:  # The flags may conflict with the server's real sizes.
        remedies.flags = {}
        remedies.add_fixes(found)
        remaining = retry([], remedies.bugs) if remedies.bugs else found
    while remaining and remedies.add_fixes(remaining):
        remaining = retry(remedies.words, remedies.bugs)
    if not (remedies.flags or remedies.bugs):
        return None
    fix = ["ehs-repro", "fix", *remedies.bugs, "--python", python, "--apply"]
    return Advice(
        serve=command.as_text(remedies.words),
        fix=shlex.join(fix) if remedies.bugs else None,
        is_confirmed=remaining == [],
        remaining=[*dict.fromkeys(f.finding.bug or f.finding.message for f in remaining or ())],
    )
