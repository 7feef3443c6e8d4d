"""The end of a `check`: its answer, what was found, what was run and what was not tested."""

from rich.console import Console

from ..formats.search_results import Advice, Checked, Reported, Tally
from ..policy import Decision
from ..reports import words
from ..reports.terminal import say
from ..search import report

_STYLES = {"safe": "bold green", "not-tested": "bold yellow"}


def why(checked: Checked, reported: list[Reported], decision: Decision) -> str:
    """The rest of the line that begins with the answer."""
    if checked.answer == "not-tested":
        errors = [result.reason for result in decision.results if result.errored]
        return next(iter(errors), "The check was interrupted.")
    harmful = [each for each in reported if not (each.is_ignored or each.is_warning)]
    if checked.answer == "unsafe":
        return "; ".join(dict.fromkeys(map(report.harm_of, harmful))) + "."
    subject = f"{checked.architecture}, shrunk, and " if checked.architecture else ""
    rest = ", apart from what is ignored or only a warning" if reported else ""
    return f"Nothing was found with {subject}these arguments{rest}."


def print_answer(console: Console, checked: Checked) -> None:
    answer = checked.answer.replace("-", " ").capitalize()
    say(console, f"{answer}: {checked.why}", _STYLES.get(checked.answer, "bold red"))


def print_check(console: Console, checked: Checked, tally: Tally, reported: list[Reported]) -> None:
    print_answer(console, checked)
    report.print_findings(console, reported)
    report.print_coverage(console, tally)
    say(console, "\n".join(checked.changes))
    if checked.deployed:
        flags = [
            f"--{name.replace('_', '-')}" + (f" {value}" if value is not True else "")
            for name, value in checked.parallelism.items()
        ]
        say(console, f"One workload went through {' '.join(['vllm serve', *flags])}.")
    if checked.ignored_by_vllm:
        say(console, f"vLLM itself ignores: {'; '.join(checked.ignored_by_vllm)}.", "yellow")
    if checked.without_effect:
        say(console, f"Left out, as they have no effect here: {', '.join(checked.without_effect)}.")
    say(console, f"Not exercised: {'; '.join(checked.not_exercised)}.")
    if checked.model_not_tested:
        say(console, f"Your model was not tested: {checked.model_not_tested}.", "yellow")
    else:
        tested = f"Your model was tested as {checked.architecture}, shrunk."
        say(console, f"{tested} {words.setting(checked)}")
    if checked.advice:
        _print_advice(console, checked.advice)


def _print_advice(console: Console, advice: Advice) -> None:
    console.print()
    if advice.is_confirmed:
        say(console, "What to do (confirmed together by running again):", "bold")
    elif advice.remaining:
        say(
            console, f"What to do, which still leaves {'; '.join(advice.remaining)}:", "bold yellow"
        )
    else:
        say(
            console, "What to do (NOT confirmed, as the run with it had no verdict):", "bold yellow"
        )
    for command in filter(None, (advice.fix, advice.serve)):
        say(console, f"  {command}")
