import json
from pathlib import Path

import typer

from . import pages, picture

app = typer.Typer()
app.command("bugs")(pages.write_bugs)
app.command("picture")(picture.write_picture)


@app.command()
def matrix(report: Path) -> None:
    pages.write_matrix(json.loads(report.read_text("utf-8")))


@app.command()
def models(report: Path) -> None:
    pages.write_grid(json.loads(report.read_text("utf-8")))


app(prog_name="scripts/write-docs")
