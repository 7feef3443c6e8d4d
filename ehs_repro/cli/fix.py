from typing import Annotated

import typer

from ..errors import InputError
from ..options import CaseOptions, RunOptions, TargetOptions


def fix(
    target: TargetOptions,
    run: RunOptions,
    options: CaseOptions,
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[BUG]...", help="A record, a case or a fix. Default: list them."),
    ] = None,
    apply: Annotated[
        bool, typer.Option("--apply", help="Change the vLLM of --python, and run the bugs' cases.")
    ] = False,
    revert: Annotated[
        bool, typer.Option("--revert", help="Take every fix out of the vLLM of --python.")
    ] = False,
) -> None:
    """Print a bug's fix as a diff against vLLM's source, or apply it."""
    if apply and revert:
        raise InputError("Give only one of --apply and --revert.")
    if (apply or revert) and (target.vllm or not target.python):
        raise InputError("Name the environment to change with --python PATH, and leave out --vllm.")
    if apply and not names:
        raise InputError("--apply needs the bugs to fix. `ehs-repro fix` lists them.")
    if revert and names:
        raise InputError("--revert takes out every fix, so it takes no bug.")
    if names and not apply and "-" in map(str, (options.json, options.junit, options.markdown)):
        raise InputError("The diff goes to standard output; give the report a file.")

    from ..commands import fix as command

    if apply:
        raise typer.Exit(command.apply(names or [], target, run, options))
    if revert:
        command.revert(target, run, options)
    else:
        command.show(names or [], target, run, options)
