"""Declares the `audit` command, and the parsing of --layers that it shares with `canary`."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..audit.options import AuditOptions
from ..errors import InputError

_MORE_IDS = re.compile(r"[][(),\d\s]+")
_WHOLE_LIST = re.compile(r".*,.*\d")


class CommandWithIds(TyperCommand):
    """A command that accepts space-separated layer ids, as in `--layers 2 4 5`.

    This is the form that the speculators training library uses.
    """

    def parse_args(self, context: Any, words: list[str]) -> list[str]:
        """Join the ids that follow --layers into one argument, then parse as usual.

        A number that is also an existing path could be an id or a folder to scan. After a
        comma-separated list, as in `--layers 2,4 5`, it is taken as a folder. Otherwise it raises
        InputError.
        """
        joined: list[str] = []
        for word in words:
            follows_ids = joined[-2:-1] == ["--layers"] or "".join(joined[-1:]).startswith(
                "--layers="
            )
            if not (follows_ids and _MORE_IDS.fullmatch(word)):
                joined.append(word)
            elif not os.path.exists(word):
                joined[-1] += f" {word}"
            elif _WHOLE_LIST.fullmatch(joined[-1]):
                joined.append(word)
            else:
                raise InputError(
                    f"{word} after --layers could be a layer id or the folder of that name. "
                    f"Join the ids with commas, or write ./{word} for the folder."
                )
        return super().parse_args(context, joined)


def audit(
    folders: Annotated[
        list[Path],
        typer.Argument(metavar="DIR...", help="Folders to scan, recursively.", readable=False),
    ],
    options: AuditOptions,
) -> None:
    """Scan saved hidden states for damage, without changing them. An interrupted scan resumes."""
    from ..audit.command import run_audit

    raise typer.Exit(run_audit(folders, options))
