"""Formats the failures and statistics of a random bug search for the terminal and as JSON."""

import json
import shlex

from rich.console import Console

from ..formats.search_results import Reported, SearchStatistics
from ..policy import with_final_verdict
from ..reports.documents import SCHEMA
from ..reports.terminal import say
from ..results import counted

_EFFECTS = {
    "spoils-drafts": "degrades the draft tokens, so that fewer are accepted",
    "corrupts-data": "corrupts the data that clients receive",
    "wastes-time": "recomputes tokens that are in the prefix cache",
    "leaves-debris": "leaves an orphan file, whose path no client receives",
    "kills-engine": "kills the engine",
}
"""What each kind of harm means for the user. `describe_harm` uses the part before the comma."""


def describe_harm(reported: Reported) -> str:
    """Return a phrase with the bug's name and its harm, such as "a new bug kills the engine"."""
    failure = reported.failure
    return f"{failure.finding.bug or 'a new bug'} {_EFFECTS[failure.effect].partition(',')[0]}"


def _heading(reported: Reported) -> str:
    failure = reported.failure
    parts = [failure.finding.bug or "new", counted(len(failure.case.requests), "request")]
    parts.append("confirmed by a replay" if failure.confirmed else "NOT confirmed by a replay")
    if reported.is_ignored:
        parts.append("ignored")
    elif reported.is_warning:
        parts.append("only a warning, because no client waits for an aborted request's file")
    return "; ".join(parts)


def print_findings(console: Console, reported: list[Reported]) -> None:
    """Print each finding with its effect, its replay command and any known workaround or fix."""
    for number, each in enumerate(reported, 1):
        failure, finding = each.failure, each.failure.finding
        console.print()
        style = "dim" if each.is_ignored else "yellow" if each.is_warning else "bold red"
        say(console, f"Finding {number}: {_heading(each)}", style)
        say(console, f"  {finding.message}")
        if failure.unjudged_replay:
            say(
                console,
                f"  The rerun to confirm it was inconclusive. {failure.unjudged_replay.reason}",
                "yellow",
            )
        effect = f"  effect: it {_EFFECTS[failure.effect]}"
        if (
            finding.bug
            and each.avoid is not None
            and failure.result.requests
            and not each.is_warning
        ):
            effect += f"; to accept this, pass --ignore {finding.bug}"
        say(console, effect)
        say(console, f"  replay: {each.replay}")
        if each.avoid is not None:
            how = f"{shlex.join(each.avoid)} (confirmed by running again)"
            say(
                console,
                f"  avoid:  {how if each.avoid else 'no safe `vllm serve` flag was found'}",
            )
        if each.fix:
            say(console, f"  fix:    --patch {each.fix} (confirmed by running again)")


def print_coverage(console: Console, statistics: SearchStatistics) -> None:
    """Print how many workloads and engines the search ran, and how many workloads failed.

    Also print the commonest reasons for which runs were skipped or ended in an error.
    """
    console.print()
    rate = statistics.workloads / max(statistics.seconds, 0.001)
    say(
        console,
        f"Ran {statistics.workloads} workloads on {statistics.engines} engines "
        f"in {statistics.seconds:.0f} s ({rate:.1f} per second); {statistics.failed} failed; "
        f"the search covered {len(statistics.conditions)} conditions (kinds of event, such as a "
        "preemption).",
    )
    for reason, count in statistics.reasons("skip").most_common(4):
        say(console, f"Engines skipped ({count}): {reason}", "dim")
    counts, errors = statistics.reasons("error"), _errors(statistics)
    for reason, count in counts.most_common(4):
        say(console, f"No verdict ({count}): {errors[reason]}", "yellow")


def _errors(statistics: SearchStatistics) -> dict[str, str]:
    """Return {error reason: "reason (log: path)"} for the runs that ended in an error.

    If several runs have the same reason, the last one's log is named.
    """
    errors = [each for each in map(with_final_verdict, statistics.others) if each.errored]
    return {e.reason: f"{e.reason} (log: {e.log})" if e.log else e.reason for e in errors}


def as_json(
    version: str, seed: int, statistics: SearchStatistics, reported: list[Reported], **more: object
) -> str:
    """Return the JSON report of a search. Keyword arguments become additional top-level keys."""
    findings = [
        each.failure.finding.model_dump()
        | {
            "case_file": str(each.path),
            "replay": each.replay,
            "requests": len(each.failure.case.requests),
            "confirmed": each.failure.confirmed,
            "matches": each.matches,
            "found_after_seconds": round(each.failure.found_after, 1),
            "effect": each.failure.effect,
            "ignored": each.is_ignored,
            "warning": each.is_warning,
            "avoid": each.avoid,
            "fix": each.fix,
        }
        for each in reported
    ]
    report = {
        "schema": SCHEMA,
        "vllm": version,
        "seed": seed,
        "seconds": round(statistics.seconds, 1),
        "engines": statistics.engines,
        "workloads": statistics.workloads,
        "failed_workloads": statistics.failed,
        "edges": dict(sorted(statistics.conditions.items())),
        "errors": list(_errors(statistics).values()),
        "findings": findings,
    }
    return json.dumps(report | more, indent=2) + "\n"
