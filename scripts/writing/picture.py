"""Generates the manual's terminal screenshot, docs/terminal.svg, from a real run."""

import io
import os
import re
import subprocess
import sys

from rich.console import Console
from rich.text import Text

from .markdown import DOCS

_ARGUMENTS = ("case", "graph-current", "--vllm", "0.22.0")
_COLUMNS = 80


def write_picture() -> None:
    """Run a failing case on vLLM 0.22.0, and save its output as docs/terminal.svg."""
    variables = os.environ | {"FORCE_COLOR": "1", "COLUMNS": str(_COLUMNS)}
    command = [sys.executable, "-m", "ehs_repro", *_ARGUMENTS]
    ran = subprocess.run(command, env=variables, capture_output=True, text=True)
    if ran.returncode != 1:
        sys.exit(f"error: the case should exit 1, but exited {ran.returncode}.\n{ran.stderr}")
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    console.print(f"$ ehs-repro {' '.join(_ARGUMENTS)}", style="bold", highlight=False)
    for line in Text.from_ansi(ran.stdout.strip()).split():
        # Leave out the log's path, which is specific to this machine.
        if not line.plain.strip().startswith("log:"):
            console.print(line)
    picture = console.export_svg(title="ehs-repro", unique_id="terminal")
    # Remove Rich's links to web fonts, which GitHub does not load.
    (DOCS / "terminal.svg").write_text(re.sub(r"\s*@font-face \{.*?\}", "", picture, flags=re.S))
