"""Prints the final report of `check`: the answer, the findings, and what was not tested."""

from dataclasses import astuple

from rich.console import Console

from ..formats.search_results import (
    Advice,
    Checked,
    ClientLimit,
    DrafterInputs,
    Reported,
    SearchStatistics,
)
from ..policy import Decision
from ..reports import words
from ..reports.terminal import print_table, say
from ..search import report
from ..system.redaction import redact

_CELL_WIDTH = 60
_STYLES = {"safe": "bold green", "not-tested": "bold yellow"}


def why(checked: Checked, reported: list[Reported], decision: Decision) -> str:
    """Return the explanation that follows "Safe:", "Unsafe:" or "Not tested:" on the first line."""
    if checked.answer == "not-tested":
        errors = [result.reason for result in decision.results if result.errored]
        return next(iter(errors), "The check was interrupted.")
    harmful = [each for each in reported if not (each.is_ignored or each.is_warning)]
    if checked.answer == "unsafe":
        harms = [*dict.fromkeys(map(report.describe_harm, harmful))]
        if checked.drafter and checked.drafter.matches is False:
            harms.insert(0, "the drafter would be served with other inputs than it is trained on")
        return "; ".join(harms) + "."
    subject = f"a scaled-down {checked.architecture} and " if checked.architecture else ""
    rest = ", apart from warnings and ignored bugs" if reported else ""
    return f"Nothing was found wrong when testing {subject}these arguments{rest}."


def print_answer(console: Console, checked: Checked) -> None:
    answer = checked.answer.replace("-", " ").capitalize()
    say(console, f"{answer}: {checked.why}", _STYLES.get(checked.answer, "bold red"))


def print_details(
    console: Console, checked: Checked, statistics: SearchStatistics, reported: list[Reported]
) -> None:
    """Print the report that follows the one-line answer, up to the suggested commands."""
    for warning in checked.warnings:
        say(console, f"Warning: {warning}", "bold yellow")
    if checked.drafter:
        _print_drafter(console, checked.drafter)
    report.print_findings(console, reported)
    if checked.columns:
        say(console, "\nThe saved files have these columns:")
    for number, text in enumerate(checked.columns):
        say(console, f"  {number}: {text}")
    report.print_coverage(console, statistics)
    if checked.changed_arguments:
        say(console, "\nThe server ran with your arguments, except for these:")
        rows = [
            [_shortened(redact(cell)) for cell in astuple(each)]
            for each in checked.changed_arguments
        ]
        print_table(console, ["argument", "yours", "in the test", "why"], rows, widest_first=26)
        console.print()
    for note in checked.changes:
        say(console, note)
    if checked.clients_must_avoid:
        say(console, "Whatever the flags, clients of this vLLM must avoid:", "yellow")
        for limit in checked.clients_must_avoid:
            say(console, f"  {_client_limit(limit)}")
    if checked.ignored_by_vllm:
        say(
            console,
            f"vLLM itself ignores these settings: {'; '.join(checked.ignored_by_vllm)}.",
            "yellow",
        )
    say(console, f"Not exercised: {'; '.join(checked.not_exercised)}.")
    if checked.model_not_tested:
        say(console, f"Your model was not tested: {checked.model_not_tested}.", "yellow")
    else:
        tested = f"Your model was tested as a scaled-down {checked.architecture}."
        say(console, f"{tested} {words.describe_setup(checked)}")
    if checked.advice:
        _print_advice(console, checked.advice)


def _print_drafter(console: Console, inputs: DrafterInputs) -> None:
    headings = {True: "Drafter: a match.", False: "Drafter: a mismatch.", None: "Drafter:"}
    say(console, f"\n{headings[inputs.matches]} {inputs.reason}", "" if inputs.matches else "bold")
    for note in inputs.notes:
        say(console, f"  {note}")
    if keys := inputs.corrected_config:
        say(console, "  To keep the saved layers, set this in the drafter's config.json:")
        say(console, f"    {keys}")
    if serve := inputs.corrected_serve:
        say(console, "  To keep the drafter's config, extract with this command:")
        say(console, f"    {serve}")


def _client_limit(limit: ClientLimit) -> str:
    return f"{limit.avoid}. {limit.summary}. [{limit.bug}]"


def _shortened(text: str) -> str:
    """Cut a table cell in the middle. The JSON report has the whole value."""
    half = _CELL_WIDTH // 2
    return text if len(text) <= _CELL_WIDTH else f"{text[:half]}...{text[-half:]}"


def lists_for_ci(checked: Checked) -> dict[str, list[str]]:
    """Return the limits of the answer, by heading, for the JUnit and Markdown reports."""
    return {
        "Warning": checked.warnings,
        "Not exercised": checked.not_exercised,
        "Clients must avoid": [*map(_client_limit, checked.clients_must_avoid)],
    }


def _print_advice(console: Console, advice: Advice) -> None:
    console.print()
    if advice.is_confirmed:
        say(
            console,
            "What to do (confirmed by repeating the whole check with these changes):",
            "bold",
        )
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
