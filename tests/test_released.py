"""What was written for commit 011f34f still works. tests/released/ holds its files, unchanged."""

import hashlib
import importlib
import json

import pytest
import torch
from safetensors.torch import save_file

from ehs_repro.catalog.loading import load_case
from ehs_repro.commands.expectations import apply_expectation, exit_status

from .helpers import RELEASED, audit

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


def test_its_cases_fail_as_they_record(old):
    files = [load_case(str(path)) for path in sorted((RELEASED / "cases").rglob("*.toml"))]
    results = old.run_all([old.job(file.path) for file in files])
    judged = [apply_expectation(results[file.name], file.case, old.version) for file in files]
    assert {r.case: r.reason for r in judged if r.verdict != "skip" and exit_status([r])} == {}
    assert results["graph-current"].max_abs_diff == 10


@pytest.mark.parametrize("patch", FAILS_WITH)
def test_its_faults_are_caught(newest, patch):
    result = newest.run(FAILS_WITH[patch], RELEASED / f"patches/{patch}.py")
    assert result.verdict == "fail", result.reason


def test_its_fix_fixes_and_its_fault_that_raises_is_told_from_vllm(old):
    assert old.run("graph-current", RELEASED / "patches/mask_padding.py").verdict == "pass"
    result = old.run("gdn-partial-group", RELEASED / "patches/whole_groups_only.py")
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


def test_its_interrupted_audit_resumes(write, tmp_path, monkeypatch):
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path / "cache"))
    file = write("corpus/0.safetensors", "")
    save_file({"hidden_states": torch.randn(4, 2, 8), "token_ids": torch.arange(4)}, file)
    code = "b5117a4a16849fa28daf77983018c15e3f9425f6d88a6248a8bca78521af1267"
    name = hashlib.sha256(repr((([file.parent], False), code)).encode()).hexdigest()[:20]
    status = file.stat()
    key = f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    finding = {"path": str(file), "kind": "nan", "rows": [1], "detail": "from the journal"}
    entry = {"path": str(file), "findings": [finding], "being_written": False}
    entry |= {"dtype": "F32", "row_shape": [2, 8]}
    write(f"cache/resume/audit-{name}.jsonl", "\n" + json.dumps([key, entry]))
    assert [each["detail"] for each in audit(file.parent)[1]["findings"]] == ["from the journal"]
