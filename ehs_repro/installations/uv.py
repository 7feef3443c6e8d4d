"""Runs uv against the package index that the user has configured."""

import os
import re
import subprocess
from collections.abc import Callable

from ..system import lifeline
from ..system.files import cache_root
from .index_settings import uv_variables

# Progress lines to hide: uv's line for each package, except for downloads of 100 MiB or more.
_HIDDEN_PROGRESS = re.compile(r"^ +(\+|Downloaded) |\(\d\d?\.\dMiB\)$")


class UvError(Exception):
    """uv exited with an error. The message is the end of its output."""


def run_uv(
    *arguments: object,
    stdin: str = "",
    on_line: Callable[[str], None] | None = None,
    cache: str = "uv",
) -> str:
    """Run uv and return its output, passing each notable progress line to `on_line`.

    `cache` names the folder, inside the harness's cache, that uv uses for its own cache. Raise
    UvError if uv fails.
    """
    from uv import find_uv_bin

    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    # Use a private uv cache. Environments hard-link into the cache, so freeing their disk space
    # means emptying it too.
    variables = os.environ | uv_variables() | {"UV_CACHE_DIR": str(root / cache), "NO_COLOR": "1"}
    for constraining in ("UV_CONSTRAINT", "UV_OVERRIDE", "PYTHONPYCACHEPREFIX"):
        variables.pop(constraining, None)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [find_uv_bin(), *arguments]
    with lifeline.running(command, env=variables, cwd=root, text=True, **pipes) as process:
        assert process.stdin and process.stdout
        with process.stdin:
            process.stdin.write(stdin)
        lines = []
        for line in process.stdout:
            lines.append(line)
            if on_line and not _HIDDEN_PROGRESS.search(line):
                on_line(line.rstrip())
        if process.wait():
            raise UvError(" ".join(" ".join(lines[-12:]).split()))
    return "".join(lines)
