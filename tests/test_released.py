"""What was written with a released commit still works. tests/released/ holds its files."""

import hashlib
import importlib
import json
import tomllib

import pytest
import torch
from safetensors.torch import save_file

from ehs_repro.cases import BugRecord
from ehs_repro.catalog import shipped
from ehs_repro.catalog.loading import load_case
from ehs_repro.identity import shows

from .helpers import RELEASED, audit

FIRST, SECOND = RELEASED / "011f34f", RELEASED / "b516b2b"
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
        if any(shows(finding, result, bug, old.version) for finding in result.findings)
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
    # The newest release has a second wait, which today's patch takes away too.
    "skip_stream_wait": ("newest", "race-arrivals", "pass"),
    "tell_every_path": ("newest", "two-completions", "pass"),
    "tell_path_early": ("newest", "stop-string", "pass"),
    "unclamp_padding": ("newest", "graph-current", "fail"),
}


def test_each_second_patch_is_tested_here_or_still_shipped():
    today = {path.read_bytes() for path in shipped.patch_files().values()}
    changed = [path for path in SECOND.glob("patches/*.py") if path.read_bytes() not in today]
    assert {path.stem for path in changed} == set(SINCE_CHANGED)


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


def test_the_second_interrupted_audit_keeps_its_findings_and_reads_the_files_again(interrupted):
    lines = (SECOND / "audit/journal.jsonl").read_text().strip().splitlines()
    marks = (SECOND / "audit/journal.bin").read_bytes()
    findings = interrupted([json.loads(line)[1] for line in lines], marks)
    own = [(each["kind"], each["rows"]) for each in findings if each["kind"] != "prefix-conflict"]
    assert own == [("huge", [2])] * 3 + [("nan", [3])]
