"""The arguments of `ehs-repro fix`, and the checks on how they are combined."""

from typing import Annotated

import typer

from ..errors import InputError
from ..options import CaseOptions, InstallationOptions, RunOptions


def fix(
    vllm_options: InstallationOptions,
    run: RunOptions,
    options: CaseOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[BUG]...",
            help="The name of a known vLLM bug, of a test case that triggers it, or of its fix. "
            "With no name, list the bugs that affect this vLLM.",
        ),
    ] = None,
    apply: Annotated[
        bool,
        typer.Option(
            "--apply",
            help="Fix each named BUG by editing the source of the vLLM installed for --python, "
            "then run a test case for each bug. The edits are rolled back if the tests do not "
            "confirm the fixes.",
        ),
    ] = False,
    revert: Annotated[
        bool,
        typer.Option("--revert", help="Undo all fixes applied to the vLLM installed for --python."),
    ] = False,
) -> None:
    """Print the fix for a known bug as a diff against vLLM's source, or apply it."""
    if apply and revert:
        raise InputError("Give only one of --apply and --revert.")
    if (apply or revert) and (vllm_options.vllm or not vllm_options.python):
        raise InputError(
            "--apply and --revert edit an installed vLLM. Name its Python interpreter with "
            "--python PATH, and leave out --vllm."
        )
    if apply and not names:
        raise InputError("--apply needs the names of the bugs to fix. `ehs-repro fix` lists them.")
    if revert and names:
        raise InputError("--revert undoes all fixes at once; leave out the bug names.")
    if names and not apply and "-" in map(str, (options.json, options.junit, options.markdown)):
        raise InputError(
            "The diff is printed on standard output, so a report cannot go there too. Give the "
            "report a file name instead of -."
        )

    from ..commands import fix as command

    if apply:
        raise typer.Exit(command.apply(names or [], vllm_options, run, options))
    if revert:
        command.revert(vllm_options, run, options)
    else:
        command.show(names or [], vllm_options, run, options)
