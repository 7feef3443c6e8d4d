"""The end of a `canary`."""

from rich.console import Console

from ..formats.canary_results import Watched
from ..results import Result, counted
from . import words
from .terminal import print_summary, say


def print_canary(console: Console, results: list[Result], watched: Watched, repeats: bool) -> None:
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
    for path in watched.left_behind:
        say(console, f"Not removed, as it is not seen to hold our tokens: {path}", "yellow")
    if repeats and any(result.verdict == "fail" for result in results):
        since = watched.last_good_round
        advice = f"`ehs-repro audit DIR --since {since}` lists the files written from then on"
        text = f"The last good round began at {since}; {advice}." if since else "No round was good."
        say(console, text, "bold red")
    say(console, f"vLLM {watched.release or '?'}: {words.tally(results)}.", "bold")
