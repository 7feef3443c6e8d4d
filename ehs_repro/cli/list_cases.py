"""The `ehs-repro list` command, which prints the shipped cases or patches."""

from typing import Annotated

from typer import Option

from ..catalog import shipped


def list_cases(
    patches: Annotated[
        bool, Option("--patches", help="List the names that --patch accepts, not the test cases.")
    ] = False,
) -> None:
    """List the test cases that ship with ehs-repro."""
    import tomllib

    from ..cases.fixes import describe_patch
    from ..reports.outputs import Outputs
    from ..reports.terminal import print_table

    if patches:
        rows = [
            (name, describe_patch(path).partition("\n")[0])
            for name, path in shipped.patch_files().items()
        ]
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
