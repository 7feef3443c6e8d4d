"""Renders an audit as one self-contained HTML page, without scripts or external resources."""

import math
import re
from collections.abc import Iterable, Iterator
from html import escape
from itertools import islice
from pathlib import Path

from ..formats.audit_results import KINDS, Audit, Finding, Picture
from ..reports.words import printable
from .grouping import group_by
from .report import closing_lines, describe

_MAX_CELLS, _MAX_LISTED = 2000, 200
_STATES = {
    "missing": "missing",
    "damaged": "damaged",
    "unjudged": "not judged, or in doubt",
    "sound": "no finding",
}
_COLOURS = {"zero": "#f08c00", "nan": "#b833c4", "finding": "#d1342f"}
_LEFT, _WIDTH, _LINE = 64, 880, 14


def _text(text: str) -> str:
    return escape(printable(text))


def _legend(names: dict[str, str]) -> str:
    """Return a colour legend, given the label for each CSS class."""
    return (
        '<p class="key">'
        + "".join(f'<i class="{c}"></i>{name}' for c, name in names.items())
        + "</p>"
    )


def _natural_sort_key(path: str) -> list[tuple[str, int]]:
    """Return a sort key that compares numbers by value, so that hs_2 comes before hs_10."""
    return [(text, int(digits[:18] or 0)) for text, digits in re.findall(r"(\D*)(\d*)", path)]


def _file_map(audit: Audit) -> Iterator[str]:
    """Yield the HTML for a grid of coloured squares that shows which files are damaged."""
    states = dict.fromkeys(audit.paths, "sound")
    states |= dict.fromkeys(
        [*(each.path for each in audit.unjudged), *audit.being_written], "unjudged"
    )
    states |= {f.path: "missing" if f.kind == "missing-file" else "damaged" for f in audit.findings}
    states |= dict.fromkeys(audit.in_doubt, "unjudged")
    paths = sorted(states, key=_natural_sort_key)
    each = math.ceil(len(paths) / _MAX_CELLS)
    unit = f"{each} files, and shows the worst of them" if each > 1 else "one file"
    yield f"<h2>All files</h2><p>Each square stands for {unit}.</p>"
    yield '<div class="map">'
    for start in range(0, len(paths), each):
        worst = min(paths[start : start + each], key=lambda path: [*_STATES].index(states[path]))
        yield f'<i class="{states[worst]}" title="{_text(worst)}"></i>'
    yield "</div>" + _legend(_STATES)


def _box(line: int, band: int, bands: int, cell: float | str) -> str:
    """Return the SVG rectangle for one heat-map cell: the `band`th of `bands` cells on a line.

    A cell covers several consecutive rows of the file. `cell` is a shade from 0 to 1, or a key of
    `_COLOURS`.
    """
    colour = _COLOURS[cell] if isinstance(cell, str) else f"hsl(211 55% {89 - 51 * cell:.0f}%)"
    place = f'x="{_LEFT + band * _WIDTH / bands:.1f}" y="{_LINE * line}"'
    return f'<rect {place} width="{_WIDTH / bands + 0.1:.1f}" height="13" fill="{colour}"/>'


def _label(line: int, x: int, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{_LINE * line + 11}" text-anchor="{anchor}">{text}</text>'


def _drawing(picture: Picture, findings: list[Finding]) -> Iterator[str]:
    """Yield one file's SVG heat map: a strip for each saved layer, and one for the faulty rows."""
    columns, bands = len(picture.cells), len(picture.cells[0])
    yield f'<svg viewBox="0 0 {_LEFT + _WIDTH} {_LINE * (columns + 2)}" role="img">'
    for column, cells in enumerate(picture.cells):
        yield _label(column, 0, f"column {column}")
        yield from (_box(column, band, bands, cell) for band, cell in enumerate(cells))
    rows = {row for finding in findings for row in finding.rows if row < picture.rows}
    yield _label(columns, 0, "findings")
    for band in sorted({row * bands // picture.rows for row in rows}):
        yield _box(columns, band, bands, "finding")
    yield _label(columns + 1, _LEFT, "row 0")
    yield _label(columns + 1, _LEFT + _WIDTH, f"row {picture.rows - 1}", "end") + "</svg>"


def _collapsible_list(title: str, lines: Iterable[str], count: int) -> str:
    """Return an HTML <details> list of at most `_MAX_LISTED` of `lines`.

    `count` is the total number of lines, so that the list can say how many it leaves out.
    """
    items = "".join(f"<li>{_text(line)}</li>" for line in islice(lines, _MAX_LISTED))
    more = f"<li>And {count - _MAX_LISTED} more.</li>" if count > _MAX_LISTED else ""
    state = " open" if count < 10 else ""
    return f"<details{state}><summary>{title}</summary><ul>{items}{more}</ul></details>"


def _body(audit: Audit, pictures: dict[str, Picture]) -> Iterator[str]:
    yield "<h1>Audit of hidden states</h1>"
    yield from (f"<p>{_text(line)}</p>" for line in closing_lines(audit))
    if audit.findings or audit.unjudged:
        yield "<h2>Findings</h2>"
    for kind, found in group_by(audit.findings, lambda each: each.kind).items():
        lines = (f"{each.path}: {describe(each)}" for each in found)
        yield _collapsible_list(
            f"<b>{kind}</b> ({len(found)}): {escape(KINDS[kind])}", lines, len(found)
        )
    if audit.unjudged:
        lines = (f"{each.path}: {each.reason}" for each in audit.unjudged)
        yield _collapsible_list(
            f"<b>not judged</b> ({len(audit.unjudged)})", lines, len(audit.unjudged)
        )
    yield from _file_map(audit)
    if pictures:
        yield "<h2>Damaged files</h2>" + _legend(
            {"size": "small to large values", "zero": "zeros", "nan": "NaN or infinity"}
        )
    by_path = group_by(audit.findings, lambda each: each.path)
    for path, picture in pictures.items():
        yield f"<figure><h3>{_text(path)}</h3>"
        yield from (f"<p>{_text(describe(finding))}</p>" for finding in by_path[path][:5])
        yield from _drawing(picture, by_path[path])
        yield "</figure>"


def as_html(audit: Audit, pictures: dict[str, Picture]) -> str:
    """Return the HTML report. `pictures` holds the heat maps to draw, by path."""
    style = Path(__file__).with_suffix(".css").read_text("utf-8")
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width">'
    head += f"<title>Audit of hidden states</title><style>{style}</style>"
    return (
        f'<!doctype html>\n<html lang="en">{head}\n'
        + "\n".join(_body(audit, pictures))
        + "\n</html>\n"
    )
