"""What a hunt found: case files, lines for the terminal, and JSON."""

import itertools
import json
import shlex
import typing
from dataclasses import dataclass
from pathlib import Path

import tomli_w
from rich.console import Console

from ..hunt.bugs import Bug
from ..hunt.search import Tally
from ..results import Edge
from .documents import SCHEMA
from .terminal import say

# Only cases with recurrent layers or a drafter of their own can reach these.
_OUT_OF_REACH = (
    "one-token-in-used-state",
    "lookahead-past-table",
    "padded-replay",
    "padded-short-group",
)


@dataclass(frozen=True)
class Reported:
    bug: Bug
    path: Path
    replay: str
    matches: str | None
    avoid: list[str] | None = None
    """From `check`: the flags with which it was run again, and did not happen."""


def save_case(bug: Bug, folder: Path) -> Path:
    """Under a name that no file has yet."""
    fields = bug.case.model_dump(exclude_defaults=True)
    fields = {"summary": "Unconfirmed: " * (not bug.confirmed) + bug.finding.message, **fields}
    stem = "-".join([bug.finding.cause or bug.finding.kind, *sorted(bug.signature.triggers)])
    folder.mkdir(parents=True, exist_ok=True)
    paths = (folder / f"{stem}-{number}.toml" for number in itertools.count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("xb") as file:
        tomli_w.dump(fields, file)
    return path


def replay_command(path: Path, options: list[str]) -> str:
    return shlex.join(["ehs-repro", "case", str(path), *options])


def print_findings(console: Console, reported: list[Reported]) -> None:
    for number, each in enumerate(reported, 1):
        bug = each.bug
        count = len(bug.case.requests)
        state = "confirmed" if bug.confirmed else "NOT confirmed in a fresh process"
        known = f"matches the shipped case {each.matches}" if each.matches else "new"
        console.print()
        say(
            console,
            f"Finding {number}: {known}; {count} request{'s' * (count != 1)}; {state}",
            "bold red",
        )
        say(console, f"  {bug.finding.message}")
        say(console, f"  replay: {each.replay}")
        if each.avoid is not None:
            how = f"{shlex.join(each.avoid)} (confirmed by running again)"
            say(console, f"  avoid:  {how if each.avoid else 'no flag that was tried avoids it'}")


def print_coverage(console: Console, tally: Tally) -> None:
    console.print()
    rate = tally.workloads / max(tally.seconds, 0.001)
    say(
        console,
        f"{tally.workloads} workloads on {tally.engines} engines in {tally.seconds:.0f} s "
        f"({rate:.1f} a second); {tally.failures} failed.",
    )
    reached = ", ".join(f"{edge} {count}" for edge, count in sorted(tally.edges.items()))
    say(console, f"Edges reached: {reached or 'none'}.")
    if missed := [e for e in typing.get_args(Edge) if e not in (*tally.edges, *_OUT_OF_REACH)]:
        say(console, f"Not reached: {', '.join(missed)}.")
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
