"""Recomputes hidden states with Transformers, in a subprocess, for `audit` and `canary`."""

import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any, Literal

from ..system import lifeline

Answer = dict[str, Any]


def recompute(
    task: Literal["whole_files", "first_layers"], may_use_gpu: bool, **arguments: Any
) -> Iterator[Answer]:
    """Run `answers(**arguments)` of the module `task` in a subprocess, and yield what it yields.

    If that function raises or the subprocess dies, the last dictionary has only the key `error`.
    Unless `may_use_gpu` is set, the subprocess sees no GPU.
    """
    variables = {"HF_HUB_DISABLE_TELEMETRY": "1"}
    if not may_use_gpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable, "-P", "-m", __name__, task]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        lifeline.running(command, stderr=log, env=os.environ | variables, **pipes) as process,
    ):
        assert process.stdin and process.stdout
        with process.stdin:
            pickle.dump(arguments, process.stdin)
        yield from (json.loads(line) for line in process.stdout if line.startswith(b'{"'))
        if (status := process.wait()) == -signal.SIGKILL:
            advice = "; try --max-memory" if task == "whole_files" else ""
            yield {"error": f"the model's process was killed, probably for lack of memory{advice}"}
        elif status:
            log.seek(0)
            yield {"error": f"the model's process ended with status {status}: {log.read()[-300:]}"}
