"""Files and imports from earlier releases of ehs-repro still work.

tests/released/ holds the cases, patches, reports and saved state of three released commits. The
test names call those commits the first, second and third release.
"""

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
CASE_FOR_FAULT = {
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
    """Run the case files, assert that each matches its bug records, and return the results."""
    results = vllm.run_all([vllm.job(file.path) for file in files])
    judged = [vllm.judged(file.path, results[file.name]) for file in files]
    is_ok = {r.case: r.accepted or r.verdict in ("pass", "skip") for r in judged}
    assert {r.case: r.reason for r in judged if not is_ok[r.case]} == {}
    assert [r.case for r in judged if r.expectation == "missing"] == []
    return results


def cases_in(commit):
    paths = sorted((commit / "cases").rglob("*.toml"))
    return [load_case(str(path)) for path in paths if "records" not in path.parts]


def test_first_release_cases_fail_as_recorded(old):
    assert run_on(old, cases_in(FIRST))["graph-current"].max_abs_diff == 10


def test_second_release_cases_fail_with_the_symptoms_in_its_records(old):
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
    expected = {bug.name for file in failing for bug in file.bugs_on(old.version)}
    assert (expected - shown, len(bugs)) == (set(), 42)
    assert any(symptom.message for name in expected for symptom in bugs[name].symptoms)


# Patches of the second release that have changed since, as (release fixture, case, verdict). The
# other patches are still shipped unchanged, so other tests cover them.
CHANGED_PATCHES = {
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
CHANGED_SINCE_THIRD = {"drop_draft_row", "mask_padding", "skip_reused_slots"}


def code_of(patch):
    """Return a patch's code in a comparable form, without its docstring.

    The names of the patch's own functions and parameters are replaced with numbers.
    """
    module = ast.parse(patch.read_bytes())
    del module.body[0]
    numbers = {}
    for node in ast.walk(module):
        if field := {ast.FunctionDef: "name", ast.arg: "arg"}.get(type(node)):
            setattr(node, field, numbers.setdefault(getattr(node, field), len(numbers)))
    for node in ast.walk(module):
        if isinstance(node, ast.Name):
            node.id = numbers.get(node.id, node.id)
    return ast.dump(module)


@pytest.mark.parametrize(
    ("commit", "tested"),
    [(SECOND, {*CHANGED_PATCHES, "skip_stream_wait"}), (THIRD, CHANGED_SINCE_THIRD)],
)
def test_each_released_patch_is_tested_here_or_still_shipped(commit, tested):
    current = {code_of(path) for path in shipped.patch_files().values() if path.suffix == ".py"}
    patches = [*commit.glob("patches/*.py")]
    assert len(patches) > 40
    assert {path.stem for path in patches if code_of(path) not in current} <= tested


def test_second_release_skip_stream_wait_patch_still_causes_a_race(newest, write):
    """The newest vLLM has a second wait that also orders the copy, so both must be removed."""
    text = "from ehs_repro.worker import planting\nplanting.skip_the_wait_for_the_drafter()"
    patches = [write("second_wait.py", text), SECOND / "patches/skip_stream_wait.py"]
    assert newest.run("race-arrivals", patches[0]).verdict == "pass"
    assert newest.run("race-arrivals", *patches).findings[0].kind == "stream-race"


# These cases also hit another recorded bug on some older vLLM releases, which they now list.
CASES_WITH_CORRECTED_BUGS = (
    "dflash-full-block",
    "dflash-rotary-layout",
    "glm5-embedding",
    "glm5-final-state",
)


def test_third_release_cases_equal_the_current_ones():
    """Comparing is enough, because other tests run all the current cases."""
    released = cases_in(THIRD)
    assert len(released) > 90
    for file in released:
        current = load_case(file.name).case
        bugs = current.bugs if file.name in CASES_WITH_CORRECTED_BUGS else file.case.bugs
        # None of these keys affects how the case runs.
        as_now = file.case.changed(summary=current.summary, slow=current.slow, bugs=bugs)
        assert as_now == current, file.name
        assert {bug.name for bug in file.case.bugs} <= {bug.name for bug in current.bugs}


def test_third_release_records_and_fix_files_load():
    bugs = [tomllib.loads(path.read_text()) for path in THIRD.glob("cases/records/bugs/*")]
    fixes = {path.stem: read_fix(path) for path in THIRD.glob("cases/records/fixes/*")}
    assert {BugRecord.model_validate(bug).fix for bug in bugs} >= fixes.keys()
    (installed,) = find_spec("vllm").submodule_search_locations
    assert all(changes([fix], Path(installed)) for fix in fixes.values())
    assert len(fixes) == 19


def test_fix_applied_by_the_third_release_can_be_reverted(tmp_path):
    package = shutil.copytree(THIRD / "fixed-package", tmp_path / "vllm")
    assert fixing.revert(package) == ["sub/limits.txt"]
    assert (package / "sub/limits.txt").read_text() == "rows = 1\ncolumns = 1\n"
    assert [path.name for path in package.iterdir()] == ["sub"]


def test_third_release_canary_report_keys_still_exist():
    report = json.loads((THIRD / "canary.json").read_text())
    relevant = {key: report[key] for key in report.keys() - {"schema", "vllm", "results"}}
    assert vars(CanarySummary(**relevant)).items() >= relevant.items()


@pytest.mark.engine
@pytest.mark.parametrize(
    ("commit", "patch"),
    [(SECOND, patch) for patch in CHANGED_PATCHES]
    + [(THIRD, p) for p in sorted(CHANGED_SINCE_THIRD)],
)
def test_released_patch_gives_the_same_verdict(request, commit, patch):
    release, case, verdict = CHANGED_PATCHES[patch]
    result = request.getfixturevalue(release).run(case, commit / f"patches/{patch}.py")
    assert result.verdict == verdict, result.reason


@pytest.mark.parametrize("patch", CASE_FOR_FAULT)
def test_first_release_faults_are_caught(newest, patch):
    result = newest.run(CASE_FOR_FAULT[patch], FIRST / f"patches/{patch}.py")
    assert result.verdict == "fail", result.reason


def test_first_release_fix_passes_and_its_raising_patch_is_not_blamed_on_vllm(old):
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
def test_released_import_paths_still_work(path):
    module, name = path.split(":")
    assert hasattr(importlib.import_module(f"ehs_repro.{module}"), name)


@pytest.fixture
def resume_audit(write, tmp_path, monkeypatch):
    """A function that resumes an audit from the given journal entries, and returns the findings.

    For each entry it first writes a file whose row 2 is huge, and makes the journal refer to that
    file.
    """
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path / "cache"))
    rules = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
    name = hashlib.sha256(repr((([tmp_path / "corpus"], False), rules)).encode()).hexdigest()[:20]

    def resume(entries, fingerprints=None):
        lines = []
        for entry in entries:
            file = write(entry["path"], "")
            states = torch.randn(4, 2, 8) * torch.tensor([1, 1, 1e30, 1])[:, None, None]
            save_file({"hidden_states": states, "token_ids": torch.arange(4)}, file)
            status = file.stat()
            key = f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
            lines.append("\n" + json.dumps([key, entry]))
        write(f"cache/resume/audit-{name}.jsonl", "".join(lines))
        if fingerprints:
            write(f"cache/resume/audit-{name}.bin", fingerprints)
        return audit(tmp_path / "corpus")[1]["findings"]

    return resume


def test_audit_interrupted_under_the_first_release_resumes(resume_audit):
    path = "corpus/0.safetensors"
    finding = {"path": path, "kind": "nan", "rows": [1], "detail": "from the journal"}
    entry = {"path": path, "findings": [finding], "being_written": False}
    findings = resume_audit([entry | {"dtype": "F32", "row_shape": [2, 8]}])
    assert [each["detail"] for each in findings] == ["", "from the journal"]


@pytest.mark.parametrize("commit", [SECOND, THIRD])
def test_audit_interrupted_under_a_later_release_keeps_findings_and_rereads_files(
    resume_audit, commit
):
    lines = (commit / "audit/journal.jsonl").read_text().strip().splitlines()
    fingerprints = (commit / "audit/journal.bin").read_bytes()
    findings = resume_audit([json.loads(line)[1] for line in lines], fingerprints)
    relevant = [
        (each["kind"], each["rows"]) for each in findings if each["kind"] != "prefix-conflict"
    ]
    assert relevant == [("huge", [2])] * 3 + [("nan", [3])]
