"""The command line: registers the commands and turns errors into exit statuses.

Each command imports its implementation only when it runs, which keeps --help fast.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import typer
from typer.core import TyperGroup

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

_SECTIONS: dict[str, dict[str, Callable[..., None]]] = {
    "Commands for generating hidden states": {
        "check": check.check,
        "models": models.models,
        "layers": layers.layers,
        "fix": fix.fix,
        "canary": canary.canary,
        "audit": audit.audit,
    },
    "Commands for maintaining vLLM": {
        "run-all": run_all.run_all,
        "case": case.case,
        "list": list_cases.list_cases,
        "exec": exec_script.exec_script,
        "matrix": matrix.matrix,
        "bisect": bisect.bisect,
        "hunt": hunt.hunt,
        "envs": envs.envs,
    },
}
"""The commands by name, under the heading that --help lists them with."""
_COMMANDS = {name: command for section in _SECTIONS.values() for name, command in section.items()}
_MAX_SUMMARY_LENGTH = 200


class _SectionedHelp(TyperGroup):
    """Lists the commands in --help under one heading for each kind of user."""

    def format_commands(self, context: Any, formatter: Any) -> None:
        for heading, names in _SECTIONS.items():
            rows = [(n, self.commands[n].get_short_help_str(_MAX_SUMMARY_LENGTH)) for n in names]
            with formatter.section(heading):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_SectionedHelp,
    help="Reproduce silent corruption in vLLM's hidden-state extraction, without a GPU.",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_PORTABLE = ("list", "layers", "audit", "canary")
"""The commands that do not start vLLM, and so work on any operating system."""
for _name, _command in _COMMANDS.items():
    # Options after the script name of `exec` belong to the script, even without a `--`.
    _settings = {"allow_interspersed_args": _name != "exec"}
    _class = audit.CommandWithIds if _name in ("audit", "canary") else None
    app.command(_name, cls=_class, context_settings=_settings)(with_option_groups(_command))


@app.callback()
def _require_linux(context: typer.Context) -> None:
    if sys.platform != "linux" and context.invoked_subcommand not in _PORTABLE:
        raise InputError(
            "vLLM's wheels are for Linux only. Run this command on Linux, in WSL or in a container."
        )


def main() -> None:
    """Run the command given in `sys.argv`, and exit with its status."""
    # Otherwise pydantic searches for plugins by reading the metadata of every installed package,
    # which is slow in vLLM's environment.
    os.environ.setdefault("PYDANTIC_DISABLE_PLUGINS", "__all__")
    redaction.remember_environment()
    redaction.remember_arguments(sys.argv[1:])
    terminal.wrap_standard_streams()
    terminal.interrupt_on_signals()
    status = _run()
    if "--git-bisect" in sys.argv and sys.argv[1] != "exec":
        from ..policy import status_for_git

        # `case` converts its own result. An error status that is left here means that no case ran,
        # so git should abort the bisection instead of skipping the commit.
        status = status_for_git(Exit(status or 0), depends_on_commit=False)
    sys.exit(status)


def _run() -> Any:
    """Run the Typer app and return its exit status, after printing any error."""
    try:
        return app(prog_name="ehs-repro")
    except SystemExit as ended:
        return ended.code
    except (InputError, NoVerdictError) as error:
        from ..reports.console import complain

        complain(str(error))
        return Exit.BAD_INPUT if isinstance(error, InputError) else Exit.NO_VERDICT
    except Exception:
        # An uncaught exception would exit with status 1, which means "vLLM failed" here.
        sys.excepthook(*sys.exc_info())
        return Exit.NO_VERDICT
