"""Break one part of the harness at a time, and check that no command exits 0 or blames vLLM."""

import json

import pytest

from ehs_repro.installations import NEWEST_TESTED

from .helpers import OLD

pytestmark = pytest.mark.engine

# Compile the fault under a path inside ehs_repro, so that it is blamed on the harness and not on
# the patch that injects it.
AS_HARNESS_CODE = """
import ehs_repro
exec(compile({!r}, ehs_repro.__path__[0] + "/worker/broken.py", "exec"), {{}})
"""
HARNESS_FAULTS = {
    "observer": """
from ehs_repro.worker.compat import hooks
hooks.when_worker_is_ready = lambda attach: None
""",
    "name": """
from vllm.v1.engine import core
del core.EngineCore
""",
    "reference": """
from ehs_repro.worker.process.subprocesses import SubprocessProxy
from ehs_repro.worker.models.weightless import Constant, Stamped
from ehs_repro.worker.models.architectures.model import Architecture
for model in (SubprocessProxy, Architecture, Constant, Stamped):
    model.states = lambda *arguments: 1 / 0
""",
    "child": """
import os
from ehs_repro.worker.run.case_runner import CaseRunner
CaseRunner._collect = lambda *arguments: os._exit(0)
""",
    "events": """
from ehs_repro.worker.process import event_log
read = event_log.read
event_log.read = lambda: event_log.clear() or read()
""",
}
COMMANDS = {
    "run-all": ["eager", "graph-current", "--vllm", OLD, "--expect-known"],
    "models": ["LlamaForCausalLM"],
    "check": ["--scaled-only", "--time", 0, "--", "--enforce-eager"],
    "hunt": ["--workloads", 2],
    "matrix": ["eager", "--vllm", OLD, "--vllm", NEWEST_TESTED],
}


@pytest.fixture(params=HARNESS_FAULTS)
def broken_harness(request, write, tmp_path, monkeypatch):
    """The command-line options that inject one fault into the harness."""
    monkeypatch.chdir(tmp_path)
    return "--patch", write("broken.py", AS_HARNESS_CODE.format(HARNESS_FAULTS[request.param]))


@pytest.mark.parametrize("command", COMMANDS)
def test_command_gives_no_verdict(warm_cli, broken_harness, command):
    finished = warm_cli(command, *broken_harness, "--json", "-", *COMMANDS[command])
    assert finished.returncode == 3, finished.stderr
    report = json.loads(finished.stdout)
    if command in ("check", "hunt"):
        assert (report["findings"], bool(report["errors"])) == ([], True)
    else:
        results = [each for run in report.get("runs", [report]) for each in run["results"]]
        assert {each["cause"] for each in results} in ({"harness"}, {"no-evidence"})


def test_bisect_blames_no_release(warm_cli, broken_harness, releases):
    finished = warm_cli(
        "bisect", "graph-current", "--bad", OLD, "--good", NEWEST_TESTED, *broken_harness
    )
    assert (finished.returncode, finished.stdout) == (3, ""), finished.stderr
