"""What a hunt found: case files, lines for the terminal, and JSON."""

import json
import shlex

from rich.console import Console

from ..formats.search_results import Reported, Tally
from ..policy import judged
from ..reports.documents import SCHEMA
from ..reports.terminal import say
from ..results import counted

_EFFECTS = {
    "spoils-drafts": "spoils the drafts, so that fewer are accepted",
    "corrupts-data": "corrupts delivered data",
    "leaves-debris": "leaves debris, a file that no client is told of",
    "kills-engine": "kills the engine",
}


def harm_of(reported: Reported) -> str:
    failure = reported.failure
    return f"{failure.finding.bug or 'a new bug'} {_EFFECTS[failure.effect].partition(',')[0]}"


def _heading(reported: Reported) -> str:
    failure = reported.failure
    parts = [failure.finding.bug or "new", counted(len(failure.case.requests), "request")]
    parts.append("confirmed" if failure.confirmed else "NOT confirmed in a fresh process")
    if reported.is_ignored:
        parts.append("ignored")
    elif reported.is_warning:
        parts.append("only a warning, as no client waits for an aborted request's file")
    return "; ".join(parts)


def print_findings(console: Console, reported: list[Reported]) -> None:
    for number, each in enumerate(reported, 1):
        failure, finding = each.failure, each.failure.finding
        console.print()
        style = "dim" if each.is_ignored else "yellow" if each.is_warning else "bold red"
        say(console, f"Finding {number}: {_heading(each)}", style)
        say(console, f"  {finding.message}")
        if failure.unjudged_replay:
            say(console, f"  Its replay has no verdict. {failure.unjudged_replay.reason}", "yellow")
        effect = f"  effect: it {_EFFECTS[failure.effect]}"
        if (
            finding.bug
            and each.avoid is not None
            and failure.result.requests
            and not each.is_warning
        ):
            effect += f"; --ignore {finding.bug} accepts it"
        say(console, effect)
        say(console, f"  replay: {each.replay}")
        if each.avoid is not None:
            how = f"{shlex.join(each.avoid)} (confirmed by running again)"
            say(
                console,
                f"  avoid:  {how if each.avoid else 'no flag was found that avoids it safely'}",
            )
        if each.fix:
            say(console, f"  fix:    --patch {each.fix} (confirmed by running again)")


def print_coverage(console: Console, tally: Tally) -> None:
    console.print()
    rate = tally.workloads / max(tally.seconds, 0.001)
    say(
        console,
        f"{tally.workloads} workloads on {tally.engines} engines in {tally.seconds:.0f} s "
        f"({rate:.1f} a second); {tally.failed} failed; "
        f"{len(tally.conditions)} conditions reached.",
    )
    for reason, count in tally.reasons("skip").most_common(4):
        say(console, f"Engines skipped ({count}): {reason}", "dim")
    counts, errors = tally.reasons("error"), _errors(tally)
    for reason, count in counts.most_common(4):
        say(console, f"No verdict ({count}): {errors[reason]}", "yellow")


def _errors(tally: Tally) -> dict[str, str]:
    """By reason: that reason with the log of one run that had it."""
    errors = [each for each in map(judged, tally.others) if each.errored]
    return {e.reason: f"{e.reason} (log: {e.log})" if e.log else e.reason for e in errors}


def as_json(version: str, seed: int, tally: Tally, reported: list[Reported], **more: object) -> str:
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
        "seconds": round(tally.seconds, 1),
        "engines": tally.engines,
        "workloads": tally.workloads,
        "failed_workloads": tally.failed,
        "edges": dict(sorted(tally.conditions.items())),
        "errors": list(_errors(tally).values()),
        "findings": findings,
    }
    return json.dumps(report | more, indent=2) + "\n"
