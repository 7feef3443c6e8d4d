"""Writes the generated part of a docs page, which is everything below the page's marker line."""

from collections.abc import Iterable, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- scripts/write-docs writes the rest. -->\n"


def page_with(page: str, generated: str) -> str:
    """Return the full text of a page, with its generated part replaced."""
    by_hand, _ = (DOCS / page).read_text("utf-8").split(MARKER)
    return f"{by_hand}{MARKER}\n{generated.rstrip()}\n"


def write_page(page: str, generated: str) -> None:
    (DOCS / page).write_text(page_with(page, generated), "utf-8")


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table whose cells are already Markdown, so nothing in them is escaped."""
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
