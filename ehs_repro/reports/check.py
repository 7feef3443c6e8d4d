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
    if checked.deployed:
        flags = [
            f"--{name.replace('_', '-')}" + (f" {value}" if value is not True else "")
            for name, value in checked.parallelism.items()
        ]
        say(console, f"One workload went through {' '.join(['vllm serve', *flags])}.")
    if checked.without_effect:
        say(console, f"Left out, as they have no effect here: {', '.join(checked.without_effect)}.")
    say(console, f"Not exercised: {'; '.join(checked.not_exercised)}.")
    is_clean = all(each.is_ignored for each in reported) and not tally.reasons("error")
    if is_clean and not interrupted:
        nothing = "Nothing else" if reported else "Nothing"
        say(console, f"{nothing} was found with these arguments.", "green")
    if checked.model_not_tested:
        say(console, f"Your model was not tested: {checked.model_not_tested}.", "yellow")
    else:
        say(console, f"Your model was tested as {checked.architecture}, shrunk.")
