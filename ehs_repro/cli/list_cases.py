"""The `ehs-repro list` command, which prints the shipped cases or patches."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..catalog import shipped


def list_cases(
    patches: Annotated[
        bool, Option("--patches", help="List the names that --patch accepts, not the test cases.")
    ] = False,
) -> None:
    """List the test cases that ship with ehs-repro."""
    import ast
    import tomllib

    from ..cases.fixes import read_fix
    from ..reports.outputs import Outputs
    from ..reports.terminal import print_table

    def summary_of(patch: Path) -> str:
        if patch.suffix == ".toml":
            summary = read_fix(patch).summary
            return f"Fix: {summary[:1].lower()}{summary[1:]}."
        return (ast.get_docstring(ast.parse(patch.read_bytes())) or "").partition("\n")[0]

    if patches:
        rows = [(name, summary_of(path)) for name, path in shipped.patch_files().items()]
    else:
        rows = [
            (
                name,
                ("Open: " if shipped.is_open(path) else "")
                + tomllib.loads(path.read_text("utf-8"))["summary"],
            )
            for name, path in shipped.case_files().items()
        ]
    print_table(Outputs().console, ("patch" if patches else "case", "summary"), rows)
