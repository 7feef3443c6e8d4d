"""Results for a terminal. Everything is printed as Text, so nothing is read as markup."""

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
    """One line, left for the terminal to wrap, so that it can be copied and searched."""
    console.print(Text(words.printable(text), style), soft_wrap=True)


def print_table(
    console: Console, columns: Sequence[str], rows: Iterable[Sequence[str]], widest_first: int = 0
) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(Text(words.printable(column)), overflow="fold")
    rows = list(rows)
    # A long name folds in the first column, and leaves the others their room.
    widest = max(cell_len(words.printable(row[0])) for row in [columns, *rows])
    table.columns[0].width = min(widest, max(widest_first, console.width // 3))
    for row in rows:
        table.add_row(*(Text(words.printable(cell), STYLES.get(cell, "")) for cell in row))
    console.print(table)


def print_explanation(console: Console, result: Result, most: int | None = 3) -> None:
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
    print_table(console, words.COLUMNS[:-1], (words.cells(result)[:-1] for result in results))
    for result in results:
        print_explanation(console, result)


def print_detail(console: Console, result: Result, with_conditions: bool = False) -> None:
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
        notes.append(f"Ids: {', '.join(map(' '.join, result.ids.items()))}.")
    if (share := result.relative_diff) is not None:
        notes.append(f"Largest error {share:.2g} of a vector; tolerance {result.tolerance}.")
    elif result.raw_abs_diff is not None:
        notes.append(f"Largest difference {result.raw_abs_diff:.2g}; tolerance {result.tolerance}.")
    if setting := words.setting(result):
        notes.append(setting)
    if result.edges and with_conditions:
        notes.append(f"Conditions reached: {', '.join(result.edges)}.")
    if any(notes):
        console.print()
    for note in filter(None, notes):
        say(console, note)
    print_explanation(console, result, most=None)
