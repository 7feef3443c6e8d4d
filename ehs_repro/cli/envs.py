"""The `ehs-repro envs` command, which manages the cached vLLM environments."""

from pathlib import Path
from typing import Annotated

from typer import Option

from ..errors import InputError


def envs(
    remove: Annotated[
        list[str] | None,
        Option(metavar="RELEASE", help="Remove this release's environment. Repeatable."),
    ] = None,
    remove_all: Annotated[
        bool, Option("--remove-all", help="Remove all cached environments.")
    ] = False,
) -> None:
    """List or remove the cached vLLM environments."""
    from ..installations import environments, slim
    from ..reports.outputs import Outputs
    from ..reports.terminal import print_table, say
    from ..system.files import cache_root

    console = Outputs().console
    to_remove = environments.cached_releases() if remove_all else list(dict.fromkeys(remove or []))
    for release in to_remove:
        if release not in environments.cached_releases():
            raise InputError(
                f"There is no environment for {release} to remove; `ehs-repro envs` lists the "
                "installed vLLM releases."
            )
    for release in to_remove:
        environments.remove(release)
        say(console, f"Removed vLLM {release}.")
    if to_remove or remove_all:
        environments.clean_download_caches()

    def size(folder: Path) -> str:
        return f"{environments.disk_usage([folder]) / environments.GIGABYTE:.1f} GB"

    def state(release: str) -> str:
        kind = "slim" if slim.is_slim(environments.path_of(release)) else "full"
        return f"ready, {kind}" if environments.is_installed(release) else "incomplete"

    rows = [(r, size(environments.path_of(r)), state(r)) for r in environments.cached_releases()]
    if rows:
        print_table(console, ("release", "size", "state"), rows)
    say(
        console,
        f"Environments in {cache_root()}: {len(rows)}. The folder uses {size(cache_root())}, "
        "counting shared files once.",
    )
