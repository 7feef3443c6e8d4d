"""Bad command-line usage gets one clear message, and unusual but valid input works."""

import subprocess
import sys
import venv

import pytest

from ehs_repro.catalog import shipped

from .helpers import REQUEST, SMALL_CASE, assert_refused, cli


def test_case_runs_from_a_path_with_special_characters(newest, write):
    assert newest.run(write("my cases/[red]é 1.toml", SMALL_CASE)).verdict == "pass"


def test_case_file_needs_only_requests(vllm, write):
    assert vllm.run(write("least.toml", REQUEST)).verdict == "pass"


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("case eagre", "Did you mean 'eager'?"),
        ("case nowhere.toml", "No such file"),
        ("case eager --patch nope", "no patch named 'nope'"),
        ("case eager --vllm banana", "not a release"),
        ("case eager --vllm 0.22.99", "no wheel of vLLM 0.22.99"),
        ("case eager --vllm ./nowhere", "does not exist"),
        ("case eager --vllm 0.22.0 --python python3", "give only one"),
        ("case eager --python /nowhere/python", "not a program"),
        ("case eager --set enforce_eager", "as in TOML"),
        ("case eager --env NAME", "NAME=VALUE"),
        ("case eager --connector mine", "package.module:name"),
        ("case eager --json .", "is a folder"),
        ("case eager --json - --junit -", "one place"),
        ("matrix --vllm >=banana", "not a range"),
        ("bisect eager --good 0.22.0 --bad 0.22", "both"),
        ("envs --remove 0.0.1", "no environment for 0.0.1"),
        ("exec -- nowhere.py", "no script nowhere.py"),
    ],
)
def test_bad_usage_is_one_message_and_status_2(arguments, phrase):
    assert_refused(cli(*arguments.split()), phrase)


def test_an_interpreter_without_vllm_is_refused(tmp_path):
    venv.create(tmp_path)
    assert_refused(cli("run-all", "--python", tmp_path / "bin/python"), "has no vLLM")


@pytest.mark.engine
def test_cuda_without_a_gpu_is_refused():
    finished = cli("run-all", "--device", "cuda", env={"CUDA_VISIBLE_DEVICES": ""})
    assert_refused(finished, "needs an NVIDIA GPU")
    assert len(finished.stderr.splitlines()) == 1


def test_non_linux_platform_is_refused():
    code = "import sys, zoneinfo, ehs_repro.cli as cli; sys.platform = 'darwin'; cli.main()"
    command = [sys.executable, "-c", code, "run-all"]
    assert_refused(subprocess.run(command, capture_output=True, text=True), "Linux only")


def test_list_and_completion_offer_the_cases():
    listed = cli("list").stdout
    assert all(name in listed for name in shipped.case_files())
    completion_env = {
        "_EHS_REPRO_COMPLETE": "complete_bash",
        "COMP_WORDS": "ehs-repro case graph",
        "COMP_CWORD": "2",
    }
    assert cli(env=completion_env).stdout.split() == ["graph-current", "graph-masked"]
