"""Generates the tables of matrix.md and models.md from the JSON reports of real runs."""

import itertools
import re
from collections import defaultdict
from typing import Any

from ehs_repro.catalog import shipped
from ehs_repro.reports import grid
from ehs_repro.reports.documents import markdown_table
from ehs_repro.results import Result

from .markdown import table, write_page

_CELLS = {"pass": "ok", "fail": "**F**", "skip": "-", "error": "?"}


def write_matrix(report: dict[str, Any]) -> None:
    """Write the verdicts of every case that fails somewhere, merging releases that agree."""
    by_release = {
        run["vllm"]: {each["case"]: _CELLS[each["verdict"]] for each in run["results"]}
        for run in report["runs"]
    }
    failing = [
        name
        for name in shipped.case_files()
        if any(cells.get(name) == _CELLS["fail"] for cells in by_release.values())
    ]
    heading, columns = ["Case"], []
    for cells, releases in itertools.groupby(
        by_release, lambda release: [by_release[release].get(name, "") for name in failing]
    ):
        first, *rest = releases
        heading.append(" to ".join([first, *rest[-1:]]))
        columns.append(cells)
    rows = [[name, *cells] for name, *cells in zip(failing, *columns, strict=True)]
    write_page("matrix.md", table(heading, rows))


def write_grid(report: dict[str, Any]) -> None:
    """Write each architecture's outcome by layer id, and why the others have no verdict."""
    results = [Result(**fields) for fields in report["results"]]
    judged = [result for result in results if result.ids]
    names_by_outcome = defaultdict(list)
    heading, rows = grid.grid(results)
    for name, *states in rows:
        names_by_outcome[tuple(states)].append(name)
    merged = [[", ".join(names), *states] for states, names in names_by_outcome.items()]
    merged.sort(key=lambda row: len(row[0]))
    # Remove absolute paths from the reasons, because they are specific to one machine.
    reasons = [
        [", ".join(names), re.sub(r"(?<![\w.])/[\w./-]+", "...", reason)[:300]]
        for reason, names in grid.untested_by_reason(results).items()
    ]
    write_page(
        "models.md",
        f"vLLM {report['vllm']}: {len(judged)} verdicts on {len(results)} architectures, of which "
        f"{sum(result.verdict == 'fail' for result in judged)} fail. Equal rows are joined.\n\n"
        f"{markdown_table(heading, merged)}\n{markdown_table(['No verdict', 'Why'], reasons)}",
    )
