"""The command line of scripts/write-docs."""

import json
from pathlib import Path

import typer

from . import pages, picture, reference

app = typer.Typer()
app.command("picture")(picture.write_picture)


@app.callback(invoke_without_command=True)
def main(context: typer.Context) -> None:
    """With no command, write docs/cases.md, docs/bugs.md and docs/conditions.md."""
    if context.invoked_subcommand is None:
        reference.write_reference()


@app.command()
def matrix(report: Path) -> None:
    """Write the table in docs/matrix.md from a report of `ehs-repro matrix --json`."""
    pages.write_matrix(json.loads(report.read_text("utf-8")))


@app.command()
def models(report: Path) -> None:
    """Write the tables in docs/models.md from a report of `ehs-repro models --json`."""
    pages.write_grid(json.loads(report.read_text("utf-8")))


app(prog_name="scripts/write-docs")
