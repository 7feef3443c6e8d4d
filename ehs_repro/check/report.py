"""Prints the final report of `check`: the answer, the findings, and what was not tested."""

from rich.console import Console

from ..formats.search_results import Advice, Checked, Reported, SearchStatistics
from ..policy import Decision
from ..reports import words
from ..reports.terminal import say
from ..search import report

_STYLES = {"safe": "bold green", "not-tested": "bold yellow"}


def why(checked: Checked, reported: list[Reported], decision: Decision) -> str:
    """Return the explanation that follows "Safe:", "Unsafe:" or "Not tested:" on the first line."""
    if checked.answer == "not-tested":
        errors = [result.reason for result in decision.results if result.errored]
        return next(iter(errors), "The check was interrupted.")
    harmful = [each for each in reported if not (each.is_ignored or each.is_warning)]
    if checked.answer == "unsafe":
        return "; ".join(dict.fromkeys(map(report.describe_harm, harmful))) + "."
    subject = f"a scaled-down {checked.architecture} and " if checked.architecture else ""
    rest = ", apart from warnings and ignored bugs" if reported else ""
    return f"Nothing was found wrong when testing {subject}these arguments{rest}."


def print_answer(console: Console, checked: Checked) -> None:
    answer = checked.answer.replace("-", " ").capitalize()
    say(console, f"{answer}: {checked.why}", _STYLES.get(checked.answer, "bold red"))


def print_check(
    console: Console, checked: Checked, statistics: SearchStatistics, reported: list[Reported]
) -> None:
    """Print the whole report, from the one-line answer to the suggested commands."""
    print_answer(console, checked)
    report.print_findings(console, reported)
    report.print_coverage(console, statistics)
    say(console, "\n".join(checked.changes))
    if checked.deployed:
        flags = [
            f"--{name.replace('_', '-')}" + (f" {value}" if value is not True else "")
            for name, value in checked.parallelism.items()
        ]
        say(console, f"Test requests were also sent through {' '.join(['vllm serve', *flags])}.")
    if checked.ignored_by_vllm:
        say(
            console,
            f"vLLM itself ignores these settings: {'; '.join(checked.ignored_by_vllm)}.",
            "yellow",
        )
    if checked.without_effect:
        say(console, f"Arguments with no effect on this test: {', '.join(checked.without_effect)}.")
    say(console, f"Not exercised: {'; '.join(checked.not_exercised)}.")
    if checked.model_not_tested:
        say(console, f"Your model was not tested: {checked.model_not_tested}.", "yellow")
    else:
        tested = f"Your model was tested as a scaled-down {checked.architecture}."
        say(console, f"{tested} {words.describe_setup(checked)}")
    if checked.advice:
        _print_advice(console, checked.advice)


def _print_advice(console: Console, advice: Advice) -> None:
    console.print()
    if advice.is_confirmed:
        say(console, "What to do (confirmed by running again with all of these changes):", "bold")
    elif advice.remaining:
        say(
            console,
            f"What to do (these problems will remain: {'; '.join(advice.remaining)}):",
            "bold yellow",
        )
    else:
        say(
            console,
            "What to do (NOT confirmed: the test with these changes could not be completed):",
            "bold yellow",
        )
    for command in filter(None, (advice.fix, advice.serve)):
        say(console, f"  {command}")
