"""Prints the final report of `canary`."""

from rich.console import Console

from ..reports import words
from ..reports.terminal import print_summary, say
from ..results import Result, counted
from .summary import CanarySummary

_MAX_PATHS_SHOWN = 10


def print_canary(console: Console, results: list[Result], summary: CanarySummary) -> None:
    """Print the table of results, their notes, and what the run did and did not test."""
    if results:
        print_summary(console, results)
    console.print()
    for result in results:
        for note in result.notes:
            say(console, f"{result.case}: {note}")
    if summary.noise:
        levels = ", ".join(f"{each:.2g}" for each in summary.noise)
        say(console, f"Numerical noise in each saved layer, as a relative error: {levels}.")
    say(
        console,
        f"Sent {summary.requests} requests and {summary.tokens} tokens in "
        f"{counted(summary.rounds, 'round')}. Not tested: {', '.join(summary.left_out)}.",
    )
    for change in summary.server_changes:
        say(console, f"{change['time']} {change['change']}", "yellow")
    say(console, describe_sensitivity(summary))
    _print_left_behind(console, summary.left_behind)
    if summary.suspect_since:
        say(console, _suspect_period(summary), "bold red")
    say(console, f"vLLM {summary.release or '?'}: {words.verdict_counts(results)}.", "bold")


def describe_sensitivity(summary: CanarySummary) -> str:
    """Return a sentence that gives the lowest rate of corrupt files this run could detect."""
    if not (rate := summary.smallest_detectable_fault_rate):
        return "No saved files could be compared with each other, so wrong rows would go unnoticed."
    return (
        f"Compared {summary.files_compared} files. The smallest fault rate that this run detects "
        f"with 95% confidence is {100 * rate:.2g}%, or one corrupt file in {int(1 / rate)}."
    )


def _print_left_behind(console: Console, paths: list[str]) -> None:
    for path in paths[:_MAX_PATHS_SHOWN]:
        say(console, f"Please remove this test file from the server's folder: {path}", "yellow")
    if len(paths) > _MAX_PATHS_SHOWN:
        say(console, f"And {len(paths) - _MAX_PATHS_SHOWN} more; --json lists them all.", "yellow")


def _suspect_period(summary: CanarySummary) -> str:
    """Return the text that says since when files may be corrupt, and how to list them."""
    since = summary.suspect_since
    command = f"`ehs-repro audit DIR --since {since}` lists the files written from then on."
    if summary.is_intermittent or not summary.last_good_round:
        why = (
            "The fault may be intermittent"
            if summary.is_intermittent
            else "No round of tests passed"
        )
        return (
            f"{why}, so any file written since this run began at {since} may be corrupt. "
            f"{command} Earlier files may be damaged too."
        )
    return (
        f"Files written since {since}, when the last passing round of tests began, may be corrupt. "
        f"{command}"
    )
