"""The end of a `canary`."""

from rich.console import Console

from ..reports import words
from ..reports.terminal import print_summary, say
from ..results import Result, counted
from .summary import Watched

_MOST_PATHS = 10


def print_canary(console: Console, results: list[Result], watched: Watched) -> None:
    if results:
        print_summary(console, results)
    console.print()
    for result in results:
        for note in result.notes:
            say(console, f"{result.case}: {note}")
    if watched.noise:
        say(console, f"Noise by column: {', '.join(f'{each:.2g}' for each in watched.noise)}.")
    say(
        console,
        f"Sent {watched.requests} requests and {watched.tokens} tokens in "
        f"{counted(watched.rounds, 'round')}. Left out: {', '.join(watched.left_out)}.",
    )
    for change in watched.server_changes:
        say(console, f"{change['time']} {change['change']}", "yellow")
    say(console, sensitivity(watched))
    _print_left_behind(console, watched.left_behind)
    if watched.suspect_since:
        say(console, _suspect_period(watched), "bold red")
    say(console, f"vLLM {watched.release or '?'}: {words.tally(results)}.", "bold")


def sensitivity(watched: Watched) -> str:
    if not (rate := watched.smallest_detectable_fault_rate):
        return "No file was compared with another."
    return (
        f"Compared {watched.files_compared} files. The smallest fault rate that this run detects "
        f"with 95% confidence is {100 * rate:.2g}%, or one corrupt file in {int(1 / rate)}."
    )


def _print_left_behind(console: Console, paths: list[str]) -> None:
    for path in paths[:_MOST_PATHS]:
        say(console, f"Left in the server's folder, for you to remove: {path}", "yellow")
    if len(paths) > _MOST_PATHS:
        say(console, f"And {len(paths) - _MOST_PATHS} more; --json lists them all.", "yellow")


def _suspect_period(watched: Watched) -> str:
    since = watched.suspect_since
    command = f"`ehs-repro audit DIR --since {since}` lists the files written from then on."
    if watched.is_intermittent or not watched.last_good_round:
        why = "The fault is intermittent" if watched.is_intermittent else "No round passed"
        return (
            f"{why}, so nothing since this run began at {since} was shown to be clean. {command} "
            "Earlier files may be damaged too."
        )
    return f"The last good round began at {since}. {command}"
