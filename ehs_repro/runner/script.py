"""Runs a Python script with the vLLM under test, for `ehs-repro exec` and `case --issue`."""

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
from ..installations import Installation
from ..system import lifeline
from ..system.redaction import redact
from ..system.variable_names import PATCHES_VARIABLE, RACES_VARIABLE, SCRATCH_VARIABLE
from .variables import require_gpu, worker_variables

_SECONDS_TO_CLEAN_UP = 5
# Python imports sitecustomize at startup, so this also sets up every interpreter that the script
# starts.
_SITE_CUSTOMIZE = "from ehs_repro.worker.exec_setup import prepare\n\nprepare()\n"


def check_command(command: list[str]) -> list[str]:
    """Return the arguments for Python, without a leading "python" or "python3".

    Raise InputError if there are none, or if the script file does not exist.
    """
    if command[0] in ("python", "python3"):
        command = command[1:]
    if not command:
        raise InputError("No script was given. Give a Python file, -m MODULE or -c CODE.")
    if not (command[0].startswith("-") or Path(command[0]).exists()):
        raise InputError(
            f"There is no script {command[0]}. Give an existing Python file, -m MODULE or -c CODE."
        )
    return command


@contextlib.contextmanager
def _script_environment(
    installation: Installation, device: Device, patches: list[Path], chosen: dict[str, str]
) -> Iterator[dict[str, str]]:
    """Yield environment variables that make Python set up the device and apply the patches.

    `chosen` holds the user's --env variables.
    """
    with tempfile.TemporaryDirectory(prefix="ehs-repro-", ignore_cleanup_errors=True) as scratch:
        Path(scratch, "sitecustomize.py").write_text(_SITE_CUSTOMIZE)
        own = {PATCHES_VARIABLE: json.dumps([*map(str, patches)]), RACES_VARIABLE: ""}
        inherited = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        variables = worker_variables(installation, device, Path(scratch), inherited | chosen | own)
        # The scratch folder comes first, so that Python finds this sitecustomize before any other.
        yield variables | {"PYTHONPATH": os.pathsep.join([scratch, variables["PYTHONPATH"]])}


def output_of_script(
    installation: Installation,
    device: Device,
    script: Path,
    patches: list[Path],
    chosen: dict[str, str],
    timeout: float,
) -> str:
    """Run a generated script and return its output, which is also saved in a log next to it.

    `chosen` holds the user's --env variables. The script is killed after `timeout` seconds.
    """
    with (
        _script_environment(installation, device, patches, chosen) as variables,
        tempfile.TemporaryFile("w+", errors="replace") as output,
    ):
        with (
            lifeline.running(
                [installation.python, script], env=variables, stdout=output, stderr=output
            ) as process,
            contextlib.suppress(subprocess.TimeoutExpired),
        ):
            process.wait(timeout)
        output.seek(0)
        text = redact(output.read())
    script.with_suffix(".fixed.log" if patches else ".log").write_text(text)
    return text


def run_script(
    installation: Installation,
    device: Device,
    command: list[str],
    patches: list[Path],
    chosen: dict[str, str],
    races: bool,
) -> tuple[int, list[str]]:
    """Run Python with the arguments in `command`, and return its exit status and any races.

    The output goes to the user's terminal. `chosen` holds the user's --env variables, and `races`
    turns on the check for CUDA stream races. Death by a signal gives status 128 plus the signal
    number, as in a shell.
    """
    if device == "cuda":
        require_gpu(installation)
    with _script_environment(installation, device, patches, chosen) as variables:
        (races_file := Path(variables[SCRATCH_VARIABLE], "races.txt")).touch()
        variables[RACES_VARIABLE] = str(races_file) if races else ""
        with lifeline.running([installation.python, *command], env=variables) as process:
            try:
                status = process.wait()
            except KeyboardInterrupt:
                process.send_signal(signal.SIGINT)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SECONDS_TO_CLEAN_UP)
                raise
        return status if status >= 0 else 128 - status, sorted(
            {*races_file.read_text().splitlines()}
        )
