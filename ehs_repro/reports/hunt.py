"""What a hunt found: case files, lines for the terminal, and JSON."""

import json
import shlex

from rich.console import Console

from ..formats.search_results import Reported, Tally
from .documents import SCHEMA
from .terminal import say

_EFFECTS = {
    "corrupts-data": "corrupts delivered data",
    "leaves-debris": "leaves debris, a file that no client is told of",
    "kills-engine": "kills the engine",
}


def print_findings(console: Console, reported: list[Reported]) -> None:
    for number, each in enumerate(reported, 1):
        bug = each.bug
        count = len(bug.case.requests)
        state = "confirmed" if bug.confirmed else "NOT confirmed in a fresh process"
        known = f"matches the shipped case {each.matches}" if each.matches else "new"
        console.print()
        say(
            console,
            f"Finding {number}: {known}; {count} request{'s' * (count != 1)}; {state}"
            + "; ignored" * each.is_ignored,
            "dim" if each.is_ignored else "bold red",
        )
        say(console, f"  {bug.finding.message}")
        named = (
            f"; --ignore {each.record} accepts it" if each.record and each.avoid is not None else ""
        )
        say(console, f"  effect: it {_EFFECTS[bug.effect]}{named}")
        say(console, f"  replay: {each.replay}")
        if each.avoid is not None:
            how = f"{shlex.join(each.avoid)} (confirmed by running again)"
            say(
                console,
                f"  avoid:  {how if each.avoid else 'no flag was found that avoids it safely'}",
            )


def print_coverage(console: Console, tally: Tally) -> None:
    console.print()
    rate = tally.workloads / max(tally.seconds, 0.001)
    say(
        console,
        f"{tally.workloads} workloads on {tally.engines} engines in {tally.seconds:.0f} s "
        f"({rate:.1f} a second); {tally.failures} failed; {len(tally.edges)} conditions reached.",
    )
    for reason, count in tally.refusals.most_common(4):
        say(console, f"Engines skipped ({count}): {reason}", "dim")
    for reason, count in tally.errors.most_common(4):
        say(console, f"No verdict ({count}): {reason}", "yellow")


def as_json(version: str, seed: int, tally: Tally, reported: list[Reported], **more: object) -> str:
    findings = [
        each.bug.finding.model_dump()
        | {
            "case_file": str(each.path),
            "replay": each.replay,
            "requests": len(each.bug.case.requests),
            "confirmed": each.bug.confirmed,
            "matches": each.matches,
            "found_after_seconds": round(each.bug.found_after, 1),
            "bug": each.record,
            "effect": each.bug.effect,
            "ignored": each.is_ignored,
            "avoid": each.avoid,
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
        "failed_workloads": tally.failures,
        "edges": dict(sorted(tally.edges.items())),
        "errors": list(tally.errors),
        "findings": findings,
    }
    return json.dumps(report | more, indent=2) + "\n"
