"""Installing ehs-repro as users do: from a wheel, from git, and through the GitHub Action."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from uv import find_uv_bin

from ehs_repro.catalog import shipped
from ehs_repro.installations import NEWEST_TESTED

from .helpers import OLD, ROOT

pytestmark = pytest.mark.full


def run(*command, cwd):
    finished = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture
def source(tmp_path):
    """A new git repository that holds a copy of the working tree."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT, folder, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        run(*git, *command, cwd=folder)
    return folder


def test_a_plain_install_does_not_resolve_to_an_old_vllm():
    pinned = run(find_uv_bin(), "pip", "compile", "pyproject.toml", cwd=ROOT)
    assert Version(re.search(r"^vllm==(\S+)", pinned, re.MULTILINE)[1]) >= Version(NEWEST_TESTED)


@pytest.fixture
def install(source, tmp_path):
    """A function that installs into a new environment, and returns the path of its `ehs-repro`."""
    uv, environment = find_uv_bin(), tmp_path / "environment"

    def installed(*arguments):
        run(uv, "venv", "--python", sys.executable, environment, cwd=tmp_path)
        run(uv, "pip", "install", "--python", environment, *arguments, cwd=tmp_path)
        shutil.rmtree(source)
        return environment / "bin/ehs-repro"

    yield installed
    shutil.rmtree(environment, ignore_errors=True)


def test_an_installed_wheel_runs_cases_and_architectures(source, install, tmp_path):
    run(find_uv_bin(), "build", "--wheel", "--python", sys.executable, cwd=source)
    (wheel,) = source.glob("dist/*.whl")
    command = install("--constraints", ROOT / "scripts/constraints.txt", wheel)
    cases = (*shipped.CORE, "deepseek-final-state")
    report = json.loads(run(command, "run-all", *cases, "--json", "-", cwd=tmp_path))
    verdicts = {result["case"]: result["verdict"] for result in report["results"]}
    assert verdicts == dict.fromkeys(cases, "pass")


def test_an_install_from_git_has_every_case(source, install, tmp_path):
    command = install("--overrides", ROOT / "scripts/without-vllm.txt", f"git+{source.as_uri()}")
    listed = run(command, "list", cwd=tmp_path)
    assert [name for name in shipped.case_files() if name not in listed] == []


@pytest.fixture
def action(tmp_path):
    """A function that runs one step of the GitHub Action, and returns its exit status.

    The given environment is linked into the action's cache, so that vLLM is not installed again.
    """

    def step(name, environment, release, **inputs):
        cached = tmp_path / "ehs-repro/cache/envs" / release
        if not cached.exists():
            cached.mkdir(parents=True)
            for part in ("bin", "lib", "pyvenv.cfg"):
                (cached / part).symlink_to(environment / part)
            (cached / "ehs-repro-complete").touch()
        runner = {
            "GITHUB_OUTPUT": tmp_path / "outputs",
            "GITHUB_STEP_SUMMARY": tmp_path / "summary",
        }
        runner |= {"RUNNER_TEMP": tmp_path, "INPUT_VLLM": release, "RELEASE": release}
        given = {f"INPUT_{key.upper()}": value for key, value in ({"base": ""} | inputs).items()}
        command = [ROOT / "scripts/action", name]
        return subprocess.call(command, env=os.environ | runner | given, cwd=tmp_path)

    return step


@pytest.mark.sweep
def test_the_action_posts_the_table_and_fails_the_job(action, old, tmp_path):
    installation = (old.workers.installation.python.parents[1], OLD)
    assert action("install", *installation) == 0
    assert action("run", *installation, arguments="eager\n 'graph-current'\n") == 1
    assert f"release={OLD}\n" in (tmp_path / "outputs").read_text()
    assert "| graph-current | fail | 10.0 |" in (tmp_path / "summary").read_text()


@pytest.mark.sweep
def test_the_action_runs_models_and_check(action, tmp_path):
    installation = (Path(sys.prefix), NEWEST_TESTED)
    serve = "--scaled-only --time 0 -- --enforce-eager --no-enable-chunked-prefill"
    assert action("install", *installation) == 0
    assert action("run", *installation, command="models", arguments="LlamaForCausalLM") == 0
    assert action("run", *installation, command="check", arguments=serve) == 0
    assert action("run", *installation, command="hunt", arguments="") == 2
    summary = (tmp_path / "summary").read_text()
    assert "| LlamaForCausalLM | pass |" in summary
    assert "| workloads | pass |" in summary
