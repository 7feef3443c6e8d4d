"""Runs a user's Python in the target, on the user's own terminal."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ..errors import InputError
from ..formats.protocol import Device
from ..system import lifeline
from ..system.redaction import redact
from ..system.variable_names import PATCHES_VARIABLE, RACES_VARIABLE, SCRATCH_VARIABLE
from ..targets import Target
from .variables import require_gpu, worker_variables

_SECONDS_TO_CLEAN_UP = 5
# Python runs this at start-up, so it also reaches every interpreter that the script starts.
_SITE_CUSTOMIZE = "from ehs_repro.worker.exec_setup import prepare\n\nprepare()\n"


def check_command(command: list[str]) -> list[str]:
    if command[0] in ("python", "python3"):
        command = command[1:]
    if not command or not (command[0].startswith("-") or Path(command[0]).exists()):
        raise InputError(f"There is no script {' '.join(command[:1])}; give a file, or -m MODULE.")
    return command


@contextlib.contextmanager
def _prepared(
    target: Target, device: Device, patches: list[Path], chosen: dict[str, str]
) -> Iterator[dict[str, str]]:
    with tempfile.TemporaryDirectory(prefix="ehs-repro-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        own = {PATCHES_VARIABLE: json.dumps([*map(str, patches)]), RACES_VARIABLE: ""}
        inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        variables = worker_variables(target, device, Path(scratch), inherited | chosen | own)
        # First, so that this sitecustomize is the one that Python finds.
        yield variables | {"PYTHONPATH": os.pathsep.join([scratch, variables["PYTHONPATH"]])}


def output_of_script(
    target: Target,
    device: Device,
    script: Path,
    patches: list[Path],
    chosen: dict[str, str],
    timeout: float,
) -> str:
    """Run a generated script. Return its output, which is also saved beside it."""
    with (
        _prepared(target, device, patches, chosen) as variables,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        with (
            lifeline.running(
                [target.python, script], env=variables, stdout=output, stderr=output
            ) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(timeout)
        output.seek(0)
        text = redact(output.read())
    script.with_suffix(".fixed.log" if patches else ".log").write_text(text)
    return text


def run_script(
    target: Target,
    device: Device,
    command: list[str],
    patches: list[Path],
    chosen: dict[str, str],
    races: bool,
) -> tuple[int, list[str]]:
    """Its status, and the races that it had."""
    if device == "cuda":
        require_gpu(target)
    with _prepared(target, device, patches, chosen) as variables:
        (found := Path(variables[SCRATCH_VARIABLE], "races.txt")).touch()
        variables[RACES_VARIABLE] = str(found) if races else ""
        with lifeline.running([target.python, *command], env=variables) as process:
            try:
                status = process.wait()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_CLEAN_UP)
                raise
        return status if status >= 0 else 128 - status, sorted({*found.read_text().splitlines()})
