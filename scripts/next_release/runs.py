"""The three things that are run, each through the command that users have."""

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
_SCRIPT_IS_RIGHT = 7
_HARNESS = [sys.executable, "-m", "ehs_repro"]
_NO_STAND_IN = re.compile(r"NoStandInError: (.+?),? has no CPU implementation")


@dataclass(frozen=True)
class Runs:
    vllm_arguments: list[str]
    """The options that choose vLLM."""
    folder: Path

    def cases(self, names: list[str]) -> list[Result]:
        return self._results("run-all", *(names or ["--open", "--slow"]), "--races")

    def architectures(self, names: list[str]) -> list[Result]:
        return self._results("models", *names)

    def drafters(self) -> list[Result]:
        return self._results("models", "--drafters")

    def script(self) -> Result:
        """It sizes its cache by gpu_memory_utilization, which no case does."""
        log = self.folder / "script.log"
        with log.open("w") as output:
            command = [*_HARNESS, "exec", *self.vllm_arguments, "--", _SCRIPT]
            status = subprocess.call(command, stdout=output, stderr=output)
        if status == _SCRIPT_IS_RIGHT:
            return Result(case=PLAIN_SCRIPT, **outcome(None, ""))
        text = log.read_text(errors="replace")
        missing = next(iter(_NO_STAND_IN.findall(text)), None)
        last_line = text.strip().rpartition("\n")[2]
        reason = f"It exited with status {status}: {last_line}"
        # No judge has watched it, so nothing shows the fault to be vLLM's.
        fields = outcome("virtual-gpu" if missing else "no-evidence", reason)
        return Result(case=PLAIN_SCRIPT, missing=missing, log=str(log), **fields)

    def _results(self, command: str, *arguments: str) -> list[Result]:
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
        subprocess.call([*_HARNESS, command, *arguments, *options], stdout=subprocess.DEVNULL)
        if not report.exists():
            raise NoVerdictError(f"`ehs-repro {command}` wrote no report; its error is above.")
        return [Result(**fields) for fields in json.loads(report.read_bytes())["results"]]
