"""The harness, installed as users install it."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from packaging.version import Version
from uv import find_uv_bin

from ehs_repro.catalog import shipped
from ehs_repro.targets import NEWEST_TESTED

from .helpers import OLD, ROOT


def run(*command, cwd):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree as it stands."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*git, *command, cwd=folder)
    return folder


def test_a_plain_install_does_not_resolve_to_an_old_vllm():
    pinned = run(find_uv_bin(), "pip", "compile", "pyproject.toml", cwd=ROOT)
    assert Version(re.search(r"^vllm==(\S+)", pinned, re.MULTILINE)[1]) >= Version(NEWEST_TESTED)


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_cases(source, tmp_path, form):
    uv, environment = find_uv_bin(), tmp_path / "environment"
    requirement = f"git+{source.as_uri()}"
    if form == "wheel":
        run(uv, "build", "--wheel", "--python", sys.executable, cwd=source)
        (requirement,) = source.glob("dist/*.whl")
    try:
        run(uv, "venv", "--python", sys.executable, environment, cwd=tmp_path)
        pinned = ("--constraints", ROOT / "scripts/constraints.txt")
        run(uv, "pip", "install", "--python", environment, *pinned, requirement, cwd=tmp_path)
        shutil.rmtree(source)
        command = environment / "bin/ehs-repro"
        listed = run(command, "list", cwd=tmp_path)
        assert all(name in listed for name in shipped.case_files())
        report = json.loads(run(command, "run-all", *shipped.CORE, "--json", "-", cwd=tmp_path))
        verdicts = {result["case"]: result["verdict"] for result in report["results"]}
        assert verdicts == dict.fromkeys(shipped.CORE, "pass")
        assert "right" in run(command, "models", "LlamaForCausalLM", cwd=tmp_path)
    finally:
        shutil.rmtree(environment, ignore_errors=True)


def test_the_action_posts_the_table_and_fails_the_job(old, tmp_path):
    environments = tmp_path / "ehs-repro/cache/envs"
    environments.mkdir(parents=True)
    (environments / OLD).symlink_to(old.workers.target.python.parents[1])
    outputs, summary = tmp_path / "outputs", tmp_path / "summary"
    given = {"INPUT_VLLM": OLD, "INPUT_BASE": "", "INPUT_ARGUMENTS": "eager\n 'graph-current'\n"}
    runner = {"RUNNER_TEMP": tmp_path, "GITHUB_OUTPUT": outputs, "GITHUB_STEP_SUMMARY": summary}
    variables = os.environ | given | runner | {"RELEASE": OLD}
    steps = [
        subprocess.call([ROOT / "scripts/action", s], env=variables) for s in ("install", "run")
    ]
    assert steps == [0, 1]
    assert f"release={OLD}\n" in outputs.read_text()
    assert "| graph-current | fail | 10.0 |" in summary.read_text()
