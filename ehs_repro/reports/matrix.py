"""Formats the output of `matrix`: a table with a row per case and a column per vLLM release."""

import json

from rich.console import Console

from ..results import Result
from . import documents, words
from .terminal import print_table, say

Matrix = dict[str, dict[str, Result]]
"""Results by vLLM release or checkout, and then by case name."""


def _cell(result: Result | None) -> str:
    """Return the verdict for a table cell, or "" if there is no result.

    Append "!" if a known bug was expected and the case did not fail, or failed in another way.
    """
    if result is None:
        return ""
    return words.label(result) + ("!" if result.expectation in ("missing", "different") else "")


def _rows(cases: list[str], matrix: Matrix, columns: list[str]) -> list[list[str]]:
    return [[case, *(_cell(matrix[column].get(case)) for column in columns)] for case in cases]


def print_matrix(console: Console, cases: list[str], matrix: Matrix) -> None:
    """Print a table of verdicts by case and vLLM release, split to fit the terminal's width.

    Then explain each error, and each result that differs from the known failure expected of it.
    """
    room = console.width - min(max(map(len, cases)), console.width // 3) - 2
    per_table = max(1, room // (max(6, *map(len, matrix)) + 2))
    for start in range(0, len(matrix), per_table):
        columns = [*matrix][start : start + per_table]
        console.print()
        print_table(console, ["case", *columns], _rows(cases, matrix, columns))
    for column, by_case in matrix.items():
        for result in by_case.values():
            if result.errored or _cell(result).endswith("!"):
                say(
                    console, f"{result.case} on {column}: {' '.join(words.explanations(result, 1))}"
                )


def as_markdown(cases: list[str], matrix: Matrix) -> str:
    return documents.markdown_table(["case", *matrix], _rows(cases, matrix, [*matrix]))


def as_json(cases: list[str], matrix: Matrix) -> str:
    runs = [
        {"vllm": column, "results": [by_case[c].model_dump() for c in cases if c in by_case]}
        for column, by_case in matrix.items()
    ]
    return json.dumps({"schema": documents.SCHEMA, "runs": runs}, indent=2) + "\n"
