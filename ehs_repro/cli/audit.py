from pathlib import Path
from typing import Annotated

import typer

from ..commands.audit_options import AuditOptions


def audit(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR...", help="Searched recursively.", readable=False)
    ],
    options: AuditOptions,
) -> None:
    """Scan saved hidden states for damage. It only reads, and resumes if interrupted."""
    from ..commands.audit import run_audit

    raise typer.Exit(run_audit(folders, options))
