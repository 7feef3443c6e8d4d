"""Runs the cases, architectures, drafters and a vLLM script through the `ehs-repro` command."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from ehs_repro.errors import NoVerdictError
from ehs_repro.policy import outcome
from ehs_repro.results import Result

PLAIN_SCRIPT = "plain-script"
_SCRIPT = Path(__file__).parents[2] / "tests/scripts/bug_report.py"
_SCRIPT_SUCCESS_STATUS = 7  # The script exits with this status if its hidden states are correct.
_EHS_REPRO = [sys.executable, "-m", "ehs_repro"]
_NO_CPU_IMPLEMENTATION = re.compile(r"NoStandInError: (.+?),? has no CPU implementation")


@dataclass(frozen=True)
class Runs:
    """Runs each part of scripts/next-release on one vLLM, and returns the results."""

    vllm_arguments: list[str]
    """The command-line options that select the vLLM under test."""
    folder: Path
    """The folder for logs and JSON reports."""

    def cases(self, names: list[str]) -> list[Result]:
        """Run the named cases with the race checker, or every case if `names` is empty."""
        return self._results("run-all", *(names or ["--open", "--slow"]), "--races")

    def architectures(self, names: list[str]) -> list[Result]:
        """Run `ehs-repro models` on the named architectures, or on all if `names` is empty."""
        return self._results("models", *names)

    def drafters(self) -> list[Result]:
        return self._results("models", "--drafters")

    def script(self) -> Result:
        """Run an ordinary vLLM script under `ehs-repro exec`, and return its outcome as a result.

        The script sizes its KV cache with gpu_memory_utilization, which no case does.
        """
        log = self.folder / "script.log"
        with log.open("w") as output:
            command = [*_EHS_REPRO, "exec", *self.vllm_arguments, "--", _SCRIPT]
            status = subprocess.call(command, stdout=output, stderr=output)
        if status == _SCRIPT_SUCCESS_STATUS:
            return Result(case=PLAIN_SCRIPT, **outcome(None, ""))
        text = log.read_text(errors="replace")
        missing = next(iter(_NO_CPU_IMPLEMENTATION.findall(text)), None)
        last_line = text.strip().rpartition("\n")[2]
        reason = f"The script exited with status {status}: {last_line}"
        # ehs-repro's checks do not run under `exec`, so there is no evidence that vLLM is at fault.
        fields = outcome("virtual-gpu" if missing else "no-evidence", reason)
        return Result(case=PLAIN_SCRIPT, missing=missing, log=str(log), **fields)

    def _results(self, command: str, *arguments: str) -> list[Result]:
        """Run an ehs-repro subcommand with `--expect-known`, and return its report's results."""
        report = self.folder / f"{command}.json"
        report.unlink(missing_ok=True)
        options = [
            *self.vllm_arguments,
            "--expect-known",
            "--work-dir",
            self.folder,
            "--json",
            report,
        ]
        subprocess.call([*_EHS_REPRO, command, *arguments, *options], stdout=subprocess.DEVNULL)
        if not report.exists():
            raise NoVerdictError(f"`ehs-repro {command}` wrote no report. See its error above.")
        return [Result(**fields) for fields in json.loads(report.read_bytes())["results"]]
