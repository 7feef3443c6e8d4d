"""`ehs-repro fix`: printing a fix as a diff, applying it to a user's vLLM, and reverting it."""

import hashlib
import itertools
import json
import os
import shlex
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from ehs_repro.cases.fixes import UnrecognisedError, as_diff, changes, read_fix
from ehs_repro.catalog import records, shipped
from ehs_repro.catalog.fixes import diff_of
from ehs_repro.errors import InputError
from ehs_repro.installations import NEWEST_TESTED, fixing

from .helpers import OLD, assert_refused, cli, linked_environment

INSTALLED = Path(find_spec("vllm").origin).parent
FIXES = {name: read_fix(path) for name, path in shipped.fix_files().items()}
FILES = sorted({edit.file for fix in FIXES.values() for edit in fix.edits})
KILLED_AT_A_REPLACEMENT = """
import itertools, os, pathlib, signal, sys
from ehs_repro.cases.fixes import read_fix
from ehs_repro.catalog import shipped
from ehs_repro.installations import fixing

replace, count = pathlib.Path.replace, itertools.count()
def or_die(draft, path):
    if next(count) == int(sys.argv[2]):
        os.kill(os.getpid(), signal.SIGKILL)
    return replace(draft, path)
pathlib.Path.replace = or_die
fixing.apply([read_fix(shipped.fix_files()["tell-every-path"])], pathlib.Path(sys.argv[1]))
"""


def contents(folder):
    """Return the hash of every file under `folder`, by relative path."""
    return {
        str(path.relative_to(folder)): hashlib.sha1(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.is_file()
    }


def copy_edited_files(folder):
    """Copy the vLLM files that any fix edits, with their bytecode, and return the package path."""
    for file in FILES:
        source = INSTALLED / file
        for path in (source, *source.parent.glob(f"__pycache__/{source.stem}.*")):
            (copy := folder / "vllm" / path.relative_to(INSTALLED)).parent.mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy2(path, copy)
    return folder / "vllm"


@pytest.fixture
def package(tmp_path):
    return copy_edited_files(tmp_path / "site")


@pytest.fixture
def environment(tmp_path):
    return linked_environment(tmp_path / "env")


def test_every_open_bug_has_a_diff_or_says_why_not():
    without_diff = [
        bug for bug in records.all_bugs() if bug.affects(NEWEST_TESTED) and not diff_of(bug)
    ]
    assert [bug.name for bug in without_diff if not bug.redesign] == []
    added = [edit.new for fix in FIXES.values() for edit in fix.edits]
    assert not any("ehs" in lines for lines in added)


def test_diffs_applied_in_either_order_equal_the_combined_fix(tmp_path):
    diffs = [as_diff(changes([fix], INSTALLED)) for fix in FIXES.values()]
    together = {file: after for file, (_, after) in changes(FIXES.values(), INSTALLED).items()}
    for command, order in ((["git", "apply"], diffs), (["patch", "-p1", "--fuzz=0"], diffs[::-1])):
        package = copy_edited_files(tmp_path / command[0])
        for diff in filter(None, order):  # A fix that the release already has gives no diff.
            subprocess.run(command, input=diff.encode(), cwd=package.parent, check=True)
        assert {file: (package / file).read_text() for file in together} == together


def test_fix_prints_the_diff_and_nothing_else():
    by_record, by_case, by_fix = (
        cli("fix", name) for name in ("sparse-partial-sum", "glm5-ranks", "reduce-capture")
    )
    assert by_record.stdout == by_case.stdout == by_fix.stdout
    assert by_fix.stdout.startswith("--- a/vllm/models/deepseek_v32/amd/model.py\n+++ b/vllm/")


def test_every_open_bug_is_listed_with_its_name_on_one_line():
    listed = {line.partition(" ")[0] for line in cli("fix").stdout.splitlines()}
    assert {bug.name for bug in records.all_bugs() if bug.affects(NEWEST_TESTED)} <= listed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["stop-loses-paths"], "Did you mean"),
        (["unwritten-file-named"], "needs a redesign"),
        (["padding-write"], "--patch mask-padding"),
        (["eager"], "no recorded bug"),
        (["stop-string", "--apply"], "--python PATH"),
        (["stop-string", "--apply", "--vllm", OLD], "--python PATH"),
    ],
)
def test_what_cannot_be_fixed_is_refused(arguments, words):
    assert_refused(cli("fix", *arguments), words)


def test_applying_to_a_cached_release_is_refused(old):
    finished = cli("fix", "stop-string", "--apply", "--python", old.workers.installation.python)
    assert_refused(finished, "cache of vLLM releases")


def test_apply_leaves_hard_links_alone_and_revert_restores_every_byte(package, tmp_path):
    before = contents(package)
    shutil.copytree(package, tmp_path / "cache", copy_function=lambda a, b: Path(b).hardlink_to(a))
    for fixes in ([FIXES["save-computed-only"]], FIXES.values()):
        assert fixing.apply(fixes, package)
    assert (changes(FIXES.values(), package), fixing.apply(FIXES.values(), package)) == ({}, {})
    assert contents(tmp_path / "cache") == before
    fixing.revert(package)
    assert contents(package) == before


def test_relative_links_are_restored_as_they_were(package, tmp_path):
    def link(source, path):
        Path(path).symlink_to(os.path.relpath(source, Path(path).parent))

    linked = shutil.copytree(package, tmp_path / "linked/vllm", copy_function=link)
    before = {path: path.readlink() for path in linked.rglob("*.py*")}
    fixing.apply(FIXES.values(), linked)
    fixing.revert(linked)
    assert {path: path.readlink() for path in linked.rglob("*.py*")} == before


@pytest.mark.parametrize("folder", [".", "v1", "v1/core/sched/__pycache__"])
def test_symlinked_folder_is_not_written_through(package, tmp_path, folder):
    (package / folder).mkdir(exist_ok=True)
    shared = (package / folder).rename(tmp_path / "shared")
    (package / folder).symlink_to(shared)
    before = contents(shared)
    with pytest.raises(InputError, match="is a link to"):
        fixing.apply([FIXES["tell-path-early"]], package)
    assert contents(shared) == before


def test_a_roll_back_keeps_earlier_fixes(package):
    original = contents(package)
    fixing.apply([FIXES["save-computed-only"]], package)
    before = {file: (package / file).read_bytes() for file in FILES}
    fixing.roll_back(fixing.apply(FIXES.values(), package), package)
    assert {file: (package / file).read_bytes() for file in FILES} == before
    fixing.revert(package)
    assert contents(package) == original


@pytest.mark.engine
def test_a_fix_whose_case_fails_is_rolled_back(environment):
    python, package = environment
    finished = cli(
        "fix", "abort-mid-prefill", "--python", python, "--apply", "--patch", "nan-value"
    )
    assert (finished.returncode, "rolled back" in finished.stdout) == (1, True), finished.stderr
    assert all((package / file).is_symlink() for file in FILES)
    assert not (package / ".ehs-repro-originals").exists()


def test_fixes_to_nvidia_model_files_also_cover_the_other_platforms():
    unfixed = set()
    for fix in FIXES.values():
        edited = {INSTALLED / edit.file for edit in fix.edits}
        for edit in (each for each in fix.edits if "/nvidia/" in each.file):
            old, family = edit.replace or edit.before or edit.after, edit.file.split("/nvidia/")[0]
            for path in {*(INSTALLED / family).glob("*/*.py")} - edited:
                if ("aux_hidden" in old or "cut" in old) and old in path.read_text():
                    unfixed.add((fix.name, str(path.relative_to(INSTALLED))))
    assert unfixed == set()


def test_source_that_is_not_recognised_changes_nothing(package):
    (package / "v1/core/sched/scheduler.py").write_text("class Scheduler: pass\n")
    before = contents(package)
    with pytest.raises(UnrecognisedError, match="does not fit"):
        fixing.apply(FIXES.values(), package)
    assert contents(package) == before


@pytest.mark.parametrize("has_a_fix", [False, True])
def test_an_error_halfway_changes_nothing(package, monkeypatch, has_a_fix):
    fixing.apply([FIXES["read-nested-ids"]] if has_a_fix else [], package)
    before, replace = {file: (package / file).read_bytes() for file in FILES}, Path.replace

    def refusing(temporary, path):
        if path == package / "v1/engine/parallel_sampling.py":
            raise PermissionError(13, "Permission denied", str(path))
        return replace(temporary, path)

    monkeypatch.setattr(Path, "replace", refusing)
    with pytest.raises(InputError, match="Permission denied"):
        fixing.apply([FIXES["tell-every-path"]], package)
    assert {file: (package / file).read_bytes() for file in FILES} == before


def test_a_revert_does_not_overwrite_a_later_installation(package):
    (file,) = fixing.apply([FIXES["read-nested-ids"]], package)
    (package / file).write_text("# The next release.\n")
    with pytest.raises(InputError, match="has changed since"):
        fixing.revert(package)


def test_a_kill_at_any_point_can_be_reverted(package):
    before, was_half_done = contents(package), False
    for count in itertools.count():
        status = subprocess.call(
            [sys.executable, "-c", KILLED_AT_A_REPLACEMENT, package, str(count)]
        )
        was_half_done |= 0 < len(changes([FIXES["tell-every-path"]], package)) < 3
        fixing.revert(package)
        assert contents(package) == before
        if status == 0:
            break
    assert was_half_done


@pytest.mark.engine
@pytest.mark.sweep
def test_following_the_advice_of_check_makes_the_server_safe(environment, write, tmp_path):
    python, package = environment
    config = {"architectures": ["MiMoForCausalLM"], "model_type": "qwen2", "num_hidden_layers": 8}
    serve = [
        write("model/config.json", json.dumps(config)).parent,
        "--enforce-eager",
        "--api-key",
        "s3cret",
    ]
    check = ["check", "--scaled-only", "--python", python, "--time", 0]
    check += ["--out", tmp_path, "--json", "-", "--"]
    unsafe = cli(*check, *serve)
    advice = json.loads(unsafe.stdout)["advice"]
    assert (unsafe.returncode, advice["is_confirmed"]) == (1, True), unsafe.stderr
    assert unsafe.stderr.splitlines()[-2:] == [f"  {advice['fix']}", f"  {advice['serve']}"]
    assert "s3cret" not in unsafe.stdout + unsafe.stderr
    applied = cli(*shlex.split(advice["fix"])[1:])
    assert (applied.returncode, "1 passed" in applied.stdout) == (0, True), applied.stderr
    assert json.loads(cli(*check, *shlex.split(advice["serve"])[2:]).stdout)["answer"] == "safe"
    assert cli("fix", "--python", python, "--revert").returncode == 0
    assert (package / "model_executor/models/mimo.py").is_symlink()
