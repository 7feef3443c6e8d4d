"""Each page ends with a part that is written here, below a marker."""

import itertools
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from ehs_repro.catalog import records, shipped
from ehs_repro.catalog.fixes import diff_of
from ehs_repro.catalog.loading import shipped_cases
from ehs_repro.reports import grid
from ehs_repro.reports.documents import markdown_table
from ehs_repro.results import Result
from ehs_repro.targets import NEWEST_TESTED

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- scripts/write-docs writes the rest. -->\n"
_CELLS = {"pass": "ok", "fail": "**F**", "skip": "-", "error": "?"}
_TRIED = (NEWEST_TESTED, "0.22.0", "0.31.0", "0.19.1")
_EFFECTS = {
    "corrupts-data": "Wrong data",
    "kills-engine": "The engine stops",
    "spoils-drafts": "Worse drafts",
    "leaves-debris": "Files that nobody is told of",
}


def _write(page: str, text: str) -> None:
    by_hand, _ = (DOCS / page).read_text("utf-8").split(MARKER)
    (DOCS / page).write_text(f"{by_hand}{MARKER}\n{text.rstrip()}\n", "utf-8")


def write_matrix(report: dict[str, Any]) -> None:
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
    lines = [heading, ["---"] * len(heading), *rows]
    _write("matrix.md", "\n".join(f"| {' | '.join(line)} |" for line in lines))


def write_grid(report: dict[str, Any]) -> None:
    results = [Result(**fields) for fields in report["results"]]
    judged = [result for result in results if result.ids]
    alike = defaultdict(list)
    heading, rows = grid.grid(results)
    for name, *states in rows:
        alike[tuple(states)].append(name)
    table = [[", ".join(names), *states] for states, names in alike.items()]
    table.sort(key=lambda row: len(row[0]))
    # A reason may quote a folder of the machine that ran it.
    reasons = [
        [", ".join(names), re.sub(r"(?<![\w.])/[\w./-]+", "...", reason)[:300]]
        for reason, names in grid.untried(results).items()
    ]
    _write(
        "models.md",
        f"vLLM {report['vllm']}: {len(judged)} verdicts on {len(results)} architectures, of which "
        f"{sum(result.verdict == 'fail' for result in judged)} fail. Equal rows are joined.\n\n"
        f"{markdown_table(heading, table)}\n{markdown_table(['No verdict', 'Why'], reasons)}",
    )


def bugs_text() -> str:
    cases = sorted(shipped_cases(), key=lambda file: len(file.case.bugs))
    parts = []
    for effect, title in _EFFECTS.items():
        parts.append(f"## {title}")
        for name in shipped.bug_files():
            bug = records.bug(name)
            if bug.report or bug.withdrawn or bug.effect != effect:
                continue
            meeting = [file for file in cases if name in [each.name for each in file.case.bugs]]
            file = min(meeting, key=lambda file: file.case.bugs[0].name != name)
            failures = file.bugs_on
            release = next(r for r in _TRIED if name in [each.name for each in failures(r)])
            fix = (
                f"`--patch {bug.fix}` fixes it."
                if bug.fix
                else bug.redesign or "No fix is shipped."
            )
            fix = f"`ehs-repro fix {name}` prints its fix." if diff_of(bug) else fix
            related = "".join(
                f" [vLLM {url.rpartition('/')[2]}]({url}) {how}."
                for url, how in bug.related.items()
            )
            parts.append(
                f"**{bug.summary}** (`{name}`, on `{bug.affected}`). {bug.cause}{related} {fix}\n\n"
                f"    ehs-repro case {file.name} --vllm {release}"
            )
    parts.append("## Withdrawn")
    parts += [
        f"**{bug.summary}** (`{bug.name}`) is no bug. {bug.withdrawn}"
        for bug in records.all_bugs()
        if bug.withdrawn
    ]
    return "\n\n".join(parts)


def write_bugs() -> None:
    _write("bugs.md", bugs_text())
