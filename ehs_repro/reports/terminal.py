"""Prints results in the terminal.

All strings are wrapped in Rich's Text, so that square brackets are never read as markup.
"""

from collections.abc import Iterable, Sequence

from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from ..results import Result, describe_rows
from . import words

STYLES = {"pass": "green", "fail": "bold red", "known": "magenta", "skip": "dim", "error": "yellow"}
STYLES |= {"right": "green", "wrong": "bold red", "crashes": "red", "refused": "dim"}


def say(console: Console, text: str, style: str = "") -> None:
    """Print text without inserting line breaks, so that it can be copied and searched."""
    console.print(Text(words.printable(text), style), soft_wrap=True)


def print_table(
    console: Console, columns: Sequence[str], rows: Iterable[Sequence[str]], widest_first: int = 32
) -> None:
    """Print a table, wrapping the first column so that it leaves room for the others.

    That column is at most a third of the console's width or `widest_first` characters wide,
    whichever is larger. The default fits every shipped name, so that a name can be copied.
    """
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(Text(words.printable(column)), overflow="fold")
    rows = list(rows)
    # Wrap a long name inside the first column, so that the other columns keep their width.
    widest = max(cell_len(words.printable(row[0])) for row in [columns, *rows])
    table.columns[0].width = min(widest, max(widest_first, console.width // 3))
    for row in rows:
        table.add_row(*(Text(words.printable(cell), STYLES.get(cell, "")) for cell in row))
    console.print(table)


def print_explanation(console: Console, result: Result, most: int | None = 3) -> None:
    """Print the case's name and verdict, what went wrong, and the path of its log.

    Print nothing for a pass that needs no explanation. `most` limits the number of findings shown,
    and None shows all.
    """
    if lines := words.explanations(result, most):
        console.print()
        say(console, f"{result.case}: {words.label(result)}", STYLES[words.label(result)])
        for line in lines:
            if console.is_terminal:
                console.print(Padding(Text(words.printable(line)), (0, 0, 0, 2), expand=False))
            else:
                say(console, f"  {line}")
        if result.log and (result.failed or result.errored):
            say(console, f"  log: {result.log}", "dim")


def print_summary(console: Console, results: list[Result]) -> None:
    """Print a table with a row per case, followed by the explanation of each non-passing case."""
    print_table(console, words.COLUMNS[:-1], (words.cells(result)[:-1] for result in results))
    for result in results:
        print_explanation(console, result)


def print_detail(console: Console, result: Result, with_conditions: bool = False) -> None:
    """Print one result in full: its verdict, a row per request, notes and all findings.

    `with_conditions` adds the events that occurred in the run, such as a prefix cache hit.
    """
    print_table(console, words.COLUMNS[:-1], [words.cells(result)[:-1]])
    if result.requests:
        console.print()
        columns = ("request", "prompt", "tokens", "saved shape", "max_abs_diff", "wrong")
        rows = [
            (
                str(request.request_index) + (" (aborted)" if request.aborted else ""),
                str(request.prompt_len),
                "right" if request.token_ids_match else "wrong",
                str(request.hidden_states_shape or "-"),
                words.number(request.max_abs_diff),
                describe_rows(request.mismatch_rows) if request.mismatch_rows else "",
            )
            for request in result.requests
        ]
        print_table(console, columns, rows)
    notes = [*result.notes, result.reason if result.passed else ""]
    if result.ids:
        notes.append(f"Result for each layer id: {', '.join(map(' '.join, result.ids.items()))}.")
    if (share := result.relative_diff) is not None:
        notes.append(
            f"Largest relative error of a saved hidden-state vector: {share:.2g} "
            f"(tolerance {result.tolerance})."
        )
    elif result.raw_abs_diff is not None:
        notes.append(
            f"Largest absolute error in the saved hidden states: {result.raw_abs_diff:.2g} "
            f"(tolerance {result.tolerance})."
        )
    notes.append(words.describe_setup(result))
    if result.not_exercised:
        notes.append(f"Not exercised: {'; '.join(result.not_exercised)}.")
    if result.edges and with_conditions:
        notes.append(f"Conditions that occurred: {', '.join(result.edges)}.")
    if any(notes):
        console.print()
    for note in filter(None, notes):
        say(console, note)
    print_explanation(console, result, most=None)
