"""`matrix`, `bisect`, and testing a vLLM checkout or wheel, on the two real releases."""

import json
import shutil
import signal
import subprocess
import zipfile
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.catalog.loading import load_architecture
from ehs_repro.commands import matrix
from ehs_repro.commands.bisection import find_boundary
from ehs_repro.installations import NEWEST_TESTED, checkouts, open_installation
from ehs_repro.installations.budget import DiskBudget
from ehs_repro.options import GpuModelChoice, RunOptions
from ehs_repro.policy import outcome
from ehs_repro.reports.console import progress
from ehs_repro.session import Session

from .helpers import OLD, assert_refused, cli, read_until, start_cli

WRITE = "vllm/model_executor/models/extract_hidden_states.py"


@given(st.data())
def test_bisection_brackets_the_change_despite_untestable_releases(data):
    count = data.draw(st.integers(2, 40))
    change = data.draw(st.integers(1, count - 1))
    unknown = data.draw(st.sets(st.integers(0, count))) - {0, count - 1}
    asked = []

    def differs(item):
        asked.append(item)
        return None if item in unknown else item >= change

    boundary = find_boundary(range(count), differs)
    assert boundary.last_same < change <= boundary.first_different
    assert {*boundary.untestable} <= unknown
    assert len(asked) == len({*asked}) <= len(unknown) + count.bit_length()


def test_bisect_finds_a_fix_and_skips_a_release_that_cannot_run(warm_cli, releases):
    finished = warm_cli("bisect", "graph-current", "--bad", OLD, "--good", NEWEST_TESTED)
    assert (finished.returncode, finished.stdout.splitlines()[-1]) == (0, NEWEST_TESTED)
    assert f"graph-current is fixed in vLLM {NEWEST_TESTED}" in finished.stdout
    assert "could not run on vLLM 0.30.0" in finished.stdout
    assert f"ehs-repro case graph-current --vllm {OLD}" in finished.stdout


def test_bisect_verifies_the_good_and_bad_releases(warm_cli, releases):
    finished = warm_cli("bisect", "graph-current", "--good", OLD, "--bad", NEWEST_TESTED)
    assert_refused(finished, f"--good is {OLD}, but", "on that release is 'fail', not 'pass'")


@pytest.mark.sweep
def test_an_interrupted_matrix_resumes(warm_cli, releases):
    command = ("matrix", "graph-current", "--vllm", OLD, "--vllm", "latest", "--expect-known")
    with start_cli(*command) as first:
        read_until(first, f"on vLLM {NEWEST_TESTED}")
        first.send_signal(signal.SIGINT)
        first.communicate(timeout=30)
    finished = warm_cli(*command, "--markdown", "-")
    assert (first.returncode, finished.returncode) == (130, 0)
    assert f"on vLLM {OLD}" not in finished.stderr
    assert "| graph-current | known | pass |" in finished.stdout


@pytest.mark.parametrize(
    ("card", "bugs"), [(None, []), (GpuModelChoice.h100, ["backend-embedding-overwritten"])]
)
def test_a_resumed_matrix_expects_the_bugs_of_the_chosen_gpu_model(monkeypatch, card, bugs):
    file, results = load_architecture("Phi3ForCausalLM"), {NEWEST_TESTED: {}}
    saved = {"case": file.name, **outcome("harness", "Saved before the interruption.")}
    journal = SimpleNamespace(done={f"{NEWEST_TESTED} {file.name}": saved})
    monkeypatch.setattr(matrix, "resuming", lambda *arguments: nullcontext(journal))
    session, budget = Session(RunOptions(card=card)), DiskBudget(30, False)
    matrix._fill(results, [file], session, None, budget, restart=False, expect_known=True)
    assert [bug.name for bug in results[NEWEST_TESTED][file.name].expected.bugs] == bugs


@pytest.fixture
def checkout(old, tmp_path):
    """A git checkout of the old release's Python source, with the padding bug fixed."""
    (installed,) = old.workers.installation.python.parents[1].glob("lib/*/site-packages/vllm")
    root = tmp_path / "my checkout"
    built = shutil.ignore_patterns("*.so", "__pycache__", "_version.py", "third_party")
    shutil.copytree(installed, root / "vllm", ignore=built)
    source = (root / WRITE).read_text()
    assert source.count("slot_mapping // block_size") == 1
    fixed = "(slot_mapping := slot_mapping.clamp_min(0)) // block_size"
    (root / WRITE).write_text(source.replace("slot_mapping // block_size", fixed))
    git = ["git", "-C", root, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["commit", "--allow-empty", "-m", "Start"], ["tag", f"v{OLD}"]):
        subprocess.run(git + command, check=True, capture_output=True)
    return root


@pytest.mark.engine
@pytest.mark.sweep
def test_matrix_compares_a_release_with_a_fixed_checkout(warm_cli, checkout):
    finished = warm_cli("matrix", "graph-current", "--vllm", OLD, "--vllm", checkout, "--json", "-")
    runs = json.loads(finished.stdout)["runs"]
    verdicts = [(run["vllm"], run["results"][0]["verdict"]) for run in runs]
    assert verdicts == [(OLD, "fail"), (str(checkout), "pass")]
    assert not list(checkout.rglob("*.pyc"))


@pytest.mark.engine
@pytest.mark.sweep
def test_git_bisect_skips_a_commit_that_cannot_be_imported_and_stops_on_bad_usage(checkout):
    (checkout / "vllm/__init__.py").write_text("import half_written")
    finished = cli("case", "eager", "--vllm", checkout, "--git-bisect")
    assert (finished.returncode, "half_written" in finished.stderr) == (125, True)
    for mistake in (["eagre"], ["eager", "--vlm", "."], ["eager", "--jobs", "many"], []):
        assert cli("case", *mistake, "--git-bisect").returncode == 128


def test_wheel_uses_the_environment_of_the_nearest_release(old, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "vllm-0.22.0.dev7-py3-none-any.whl", "w") as wheel:
        wheel.writestr("vllm/__init__.py", "MINE = 7")
        wheel.writestr("vllm-0.22.0.dev7.dist-info/METADATA", "Version: 0.22.0.dev7\n")
    code = "import vllm, vllm._version as built; print(vllm.MINE, built.version)"
    assert cli("exec", "--vllm", path, "--", "-c", code).stdout == f"7 {OLD}\n"
    with open_installation(str(path), None, progress) as installation:
        assert installation.version == "0.22.0.dev7"


def test_development_checkout_uses_the_preceding_release(package_index, write, tmp_path):
    package_index.add("0.30.0", "0.31.0")
    write("PKG-INFO", "Name: vllm\nVersion: 0.30.1.dev40+g123\n")
    assert checkouts.nearest_release(tmp_path) == "0.30.0"
