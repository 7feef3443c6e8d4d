"""The command line. Commands import what they need when they run, to keep --help quick."""

import os
import sys
from collections.abc import Callable
from typing import Any

import typer

from ..errors import Exit, InputError, NoVerdictError
from ..system import redaction, terminal
from . import (
    audit,
    bisect,
    canary,
    case,
    check,
    envs,
    exec_script,
    fix,
    hunt,
    layers,
    list_cases,
    matrix,
    models,
    run_all,
)
from .groups import with_option_groups

app = typer.Typer(
    help="Reproduce silent corruption in vLLM's hidden-state extraction, without a GPU.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "check": check.check,
    "fix": fix.fix,
    "canary": canary.canary,
    "models": models.models,
    "layers": layers.layers,
    "audit": audit.audit,
    "run-all": run_all.run_all,
    "case": case.case,
    "list": list_cases.list_cases,
    "exec": exec_script.exec_script,
    "matrix": matrix.matrix,
    "bisect": bisect.bisect,
    "hunt": hunt.hunt,
    "envs": envs.envs,
}
_PORTABLE = ("list", "layers", "audit", "canary")
for _name, _command in _COMMANDS.items():
    # What follows exec's script is the script's, even without a `--`.
    _settings = {"allow_interspersed_args": _name != "exec"}
    _class = audit.CommandWithIds if _name in ("audit", "canary") else None
    app.command(_name, cls=_class, context_settings=_settings)(with_option_groups(_command))


@app.callback()
def _require_linux(context: typer.Context) -> None:
    if sys.platform != "linux" and context.invoked_subcommand not in _PORTABLE:
        raise InputError("vLLM's wheels are for Linux only; use it, WSL or a container.")


def main() -> None:
    # To find its plugins, pydantic would read the metadata of every package beside vLLM.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    redaction.remember_environment()
    redaction.remember_arguments(sys.argv[1:])
    terminal.wrap_standard_streams()
    terminal.interrupt_on_signals()
    status = _run()
    if "--git-bisect" in sys.argv and sys.argv[1] != "exec":
        from ..policy import status_for_git

        status = status_for_git(Exit(status or 0), is_of_this_commit=False)  # No case was tried.
    sys.exit(status)


def _run() -> Any:
    try:
        return app(prog_name="ehs-repro")
    except SystemExit as ended:
        return ended.code
    except (InputError, NoVerdictError) as error:
        from ..reports.console import complain

        complain(str(error))
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.NO_VERDICT
    except Exception:
        # Python's own status would be 1, which here says that vLLM failed.
        sys.excepthook(*sys.exc_info())
        return Exit.NO_VERDICT
