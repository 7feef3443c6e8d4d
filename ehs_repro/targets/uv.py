"""Runs uv against the package index that the user has configured."""

import configparser
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from platformdirs import user_config_path

from ..system import lifeline
from ..system.files import cache_root

_UV_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "UV_INDEX", "UV_CONFIG_FILE")


class UvError(Exception):
    """Its message is what uv printed."""


def pip_index() -> str | None:
    """uv ignores pip's settings, which are where most people name their mirror."""
    configured = (user_config_path("uv") / "uv.toml", Path("/etc/uv/uv.toml"))
    if any(map(os.environ.get, _UV_INDEX_VARIABLES)) or any(map(Path.exists, configured)):
        return None
    settings = configparser.RawConfigParser(strict=False)
    homes = (Path("/etc"), Path.home() / ".pip", user_config_path("pip"), Path(sys.prefix))
    settings.read([*(home / "pip.conf" for home in homes), os.environ.get("PIP_CONFIG_FILE", "")])
    return os.environ.get("PIP_INDEX_URL") or settings.get("global", "index-url", fallback=None)


def run_uv(
    *arguments: object,
    stdin: str = "",
    on_line: Callable[[str], None] | None = None,
    cache: str = "uv",
) -> str:
    from uv import find_uv_bin

    root = cache_root()
    root.mkdir(parents=True, exist_ok=True)
    # Its own cache: environments link into it, so disk is freed only when both go.
    variables = os.environ | {"UV_CACHE_DIR": str(root / cache), "NO_COLOR": "1"}
    for constraining in ("UV_CONSTRAINT", "UV_OVERRIDE", "PYTHONPYCACHEPREFIX"):
        variables.pop(constraining, None)
    if mirror := pip_index():
        variables["UV_DEFAULT_INDEX"] = mirror
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    command = [find_uv_bin(), *arguments]
    with lifeline.running(command, env=variables, cwd=root, text=True, **pipes) as process:
        assert process.stdin and process.stdout
        with process.stdin:
            process.stdin.write(stdin)
        lines = []
        for line in process.stdout:
            lines.append(line)
            if on_line:
                on_line(line.rstrip())
        if process.wait():
            raise UvError(" ".join(" ".join(lines[-12:]).split()))
    return "".join(lines)
