"""The end of a `check`: what was run, what was found, and what was not tested."""

from rich.console import Console

from ..formats.search_results import Checked, Reported, Tally
from . import hunt
from .terminal import say


def print_check(
    console: Console, checked: Checked, tally: Tally, reported: list[Reported], interrupted: bool
) -> None:
    say(console, "\n".join(["", *checked.changes]))
    hunt.print_findings(console, reported)
    hunt.print_coverage(console, tally)
    if not interrupted:
        flags = [
            f"--{name.replace('_', '-')}" + f" {value}" * (value is not True)
            for name, value in checked.parallelism.items()
        ]
        say(console, f"One workload went through {' '.join(['vllm serve', *flags])}.")
    if checked.without_effect:
        say(console, f"Left out, as they have no effect here: {', '.join(checked.without_effect)}.")
    say(console, f"Not exercised: {'; '.join(checked.not_exercised)}.")
    if not (tally.bugs or interrupted or tally.errors):
        say(console, f"Nothing{' else' * bool(reported)} was found with these arguments.", "green")
    if checked.model_not_tested or interrupted:
        why = checked.model_not_tested or "the check was interrupted"
        say(console, f"Your model was not tested: {why}.", "yellow")
    else:
        say(console, f"Your model was tested as {checked.architecture}, shrunk.")
