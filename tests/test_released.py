"""What was written with a released commit still works. tests/released/ holds its files."""

import ast
import hashlib
import importlib
import json
import shutil
import tomllib
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ehs_repro.canary.summary import CanarySummary
from ehs_repro.cases import BugRecord
from ehs_repro.cases.fixes import changes, read_fix
from ehs_repro.catalog import shipped
from ehs_repro.catalog.loading import load_case
from ehs_repro.identity import matches_bug
from ehs_repro.installations import fixing

from .helpers import RELEASED, audit

FIRST, SECOND, THIRD = (RELEASED / commit for commit in ("011f34f", "b516b2b", "1b3be2e"))
FAILS_WITH = {
    "change_last_token": "max-len-boundary",
    "change_value": "eager",
    "drop_draft_row": "output-tokens",
    "final_state_early": "layer-ids",
    "nan_value": "eager",
    "shift_rows": "chunked-prefill",
    "skip_reused_slots": "block-reuse",
    "stale_state_index": "mamba-padding",
    "unclamp_lookahead": "block-table-overflow",
    "unclamp_padding": "graph-current",
}


def run_on(vllm, files):
    """Each file's result, which has to be as its records say."""
    results = vllm.run_all([vllm.job(file.path) for file in files])
    judged = [vllm.judged(file.path, results[file.name]) for file in files]
    is_green = {r.case: r.accepted or r.verdict in ("pass", "skip") for r in judged}
    assert {r.case: r.reason for r in judged if not is_green[r.case]} == {}
    assert [r.case for r in judged if r.expectation == "missing"] == []
    return results


def cases_in(commit):
    paths = sorted((commit / "cases").rglob("*.toml"))
    return [load_case(str(path)) for path in paths if "records" not in path.parts]


def test_the_first_cases_fail_as_they_record(old):
    assert run_on(old, cases_in(FIRST))["graph-current"].max_abs_diff == 10


def test_the_second_cases_fail_with_the_symptoms_of_their_own_records(old):
    bugs = {
        path.stem: BugRecord.model_validate(tomllib.loads(path.read_text()))
        for path in (SECOND / "cases/records/bugs").iterdir()
    }
    failing = [f for f in cases_in(SECOND) if f.bugs_on(old.version) and not f.case.slow]
    results = run_on(old, failing)
    shown = {
        name
        for name, bug in bugs.items()
        for result in results.values()
        if any(matches_bug(finding, result, bug, old.version) for finding in result.findings)
    }
    due = {bug.name for file in failing for bug in file.bugs_on(old.version)}
    assert (due - shown, len(bugs)) == (set(), 42)
    assert any(symptom.message for name in due for symptom in bugs[name].symptoms)


# The others are still shipped as they were, and tested as such.
SINCE_CHANGED = {
    "add_capture": ("newest", "exaone-capture", "pass"),
    "capture_final_state": ("newest", "glm5-final-state", "pass"),
    "capture_streams": ("newest", "deepseek-v4", "pass"),
    "copy_embedding": ("newest", "kimi-embedding", "pass"),
    "count_embeddings": ("newest", "prompt-embeds", "pass"),
    "drop_draft_row": ("newest", "output-tokens", "fail"),
    "embed_in_place": ("newest", "language-model-only", "pass"),
    "feed_last_token": ("old", "repeated-tokens", "pass"),
    "mask_padding": ("old", "graph-current", "pass"),
    "no_draft_for_new_prompt": ("newest", "gdn-joining-prompt", "pass"),
    "save_computed_only": ("newest", "abort-mid-prefill", "pass"),
    "skip_reused_slots": ("newest", "block-reuse", "fail"),
    "tell_every_path": ("newest", "two-completions", "pass"),
    "tell_path_early": ("newest", "stop-string", "pass"),
    "unclamp_padding": ("newest", "graph-current", "fail"),
}


def code_of(patch):
    """Without its docstring, and whatever its functions are called."""
    statements = ast.parse(patch.read_bytes()).body[1:]
    for function in (each for each in statements if isinstance(each, ast.FunctionDef)):
        function.name = ""
    return tuple(map(ast.dump, statements))


@pytest.mark.parametrize(
    ("commit", "tested"), [(SECOND, {*SINCE_CHANGED, "skip_stream_wait"}), (THIRD, set())]
)
def test_each_patch_is_tested_here_or_still_shipped(commit, tested):
    today = {code_of(path) for path in shipped.patch_files().values() if path.suffix == ".py"}
    patches = [*commit.glob("patches/*.py")]
    assert len(patches) > 40
    assert {path.stem for path in patches if code_of(path) not in today} <= tested


def test_the_second_patch_that_skips_a_wait_still_causes_a_race(newest, write):
    """The newest release has a second wait, and either one orders the copy."""
    text = "from ehs_repro.worker import planting\nplanting.skip_the_wait_for_the_drafter()"
    patches = [write("second_wait.py", text), SECOND / "patches/skip_stream_wait.py"]
    assert newest.run("race-arrivals", patches[0]).verdict == "pass"
    assert newest.run("race-arrivals", *patches).findings[0].kind == "stream-race"


def test_the_third_cases_mean_what_todays_do():
    """Today's are all run by other tests."""
    released = cases_in(THIRD)
    assert len(released) > 90
    for file in released:
        today = load_case(file.name)
        assert file.case.changed(summary="") == today.case.changed(summary=""), file.name


def test_the_third_records_and_fix_files_open():
    bugs = [tomllib.loads(path.read_text()) for path in THIRD.glob("cases/records/bugs/*")]
    fixes = {path.stem: read_fix(path) for path in THIRD.glob("cases/records/fixes/*")}
    assert {BugRecord.model_validate(bug).fix for bug in bugs} >= fixes.keys()
    (installed,) = find_spec("vllm").submodule_search_locations
    assert all(changes([fix], Path(installed)) for fix in fixes.values())
    assert len(fixes) == 19


def test_originals_that_the_third_fix_saved_are_restored(tmp_path):
    package = shutil.copytree(THIRD / "fixed-package", tmp_path / "vllm")
    assert fixing.revert(package) == ["sub/limits.txt"]
    assert (package / "sub/limits.txt").read_text() == "rows = 1\ncolumns = 1\n"
    assert [path.name for path in package.iterdir()] == ["sub"]


def test_the_third_canary_report_has_no_key_that_todays_lacks():
    report = json.loads((THIRD / "canary.json").read_text())
    own = {key: report[key] for key in report.keys() - {"schema", "vllm", "results"}}
    assert vars(CanarySummary(**own)).items() >= own.items()


@pytest.mark.engine
@pytest.mark.parametrize("patch", SINCE_CHANGED)
def test_a_second_patch_does_what_it_did(request, patch):
    release, case, verdict = SINCE_CHANGED[patch]
    result = request.getfixturevalue(release).run(case, SECOND / f"patches/{patch}.py")
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize("patch", FAILS_WITH)
def test_its_faults_are_caught(newest, patch):
    result = newest.run(FAILS_WITH[patch], FIRST / f"patches/{patch}.py")
    assert result.verdict == "fail", result.reason


def test_its_fix_fixes_and_its_fault_that_raises_is_told_from_vllm(old):
    assert old.run("graph-current", FIRST / "patches/mask_padding.py").verdict == "pass"
    result = old.run("gdn-partial-group", FIRST / "patches/whole_groups_only.py")
    assert (result.verdict, "whole_groups_only.py:" in result.reason) == ("error", True)


@pytest.mark.parametrize(
    "path",
    [
        "cases:Case",
        "results:Result",
        "layer_ids:to_vllm",
        "worker.planting:alter_rows",
        "worker.releases:by_slot",
        "worker.compat.releases:learn_cache_layout",
        "worker.compat.storage:connector_class",
        "worker.models.recurrent:BLOCK_INDICES",
        "virtual_gpu.errors:NoStandInError",
    ],
)
def test_its_import_paths_stay(path):
    module, name = path.split(":")
    assert hasattr(importlib.import_module(f"ehs_repro.{module}"), name)


@pytest.fixture
def interrupted(write, tmp_path, monkeypatch):
    """Writes files whose row 2 is huge, and a journal as if it were of them. Gives the findings."""
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path / "cache"))
    rules = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
    name = hashlib.sha256(repr((([tmp_path / "corpus"], False), rules)).encode()).hexdigest()[:20]

    def resume(entries, marks=None):
        lines = []
        for entry in entries:
            file = write(entry["path"], "")
            states = torch.randn(4, 2, 8) * torch.tensor([1, 1, 1e30, 1])[:, None, None]
            save_file({"hidden_states": states, "token_ids": torch.arange(4)}, file)
            status = file.stat()
            key = f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            lines.append("\n" + json.dumps([key, entry]))
        write(f"cache/resume/audit-{name}.jsonl", "".join(lines))
        if marks:
            write(f"cache/resume/audit-{name}.bin", marks)
        return audit(tmp_path / "corpus")[1]["findings"]

    return resume


def test_the_first_interrupted_audit_resumes(interrupted):
    path = "corpus/0.safetensors"
    finding = {"path": path, "kind": "nan", "rows": [1], "detail": "from the journal"}
    entry = {"path": path, "findings": [finding], "being_written": False}
    findings = interrupted([entry | {"dtype": "F32", "row_shape": [2, 8]}])
    assert [each["detail"] for each in findings] == ["", "from the journal"]


@pytest.mark.parametrize("commit", [SECOND, THIRD])
def test_a_later_interrupted_audit_keeps_its_findings_and_reads_the_files_again(
    interrupted, commit
):
    lines = (commit / "audit/journal.jsonl").read_text().strip().splitlines()
    marks = (commit / "audit/journal.bin").read_bytes()
    findings = interrupted([json.loads(line)[1] for line in lines], marks)
    own = [(each["kind"], each["rows"]) for each in findings if each["kind"] != "prefix-conflict"]
    assert own == [("huge", [2])] * 3 + [("nan", [3])]
