"""The five core cases on real vLLM releases: their reports, and the faults that make them fail."""

import json
from xml.etree import ElementTree

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.formats.protocol import ALL_RESULTS
from ehs_repro.installations import NEWEST_TESTED

from .helpers import OLD, ROOT, cli

pytestmark = pytest.mark.engine


def test_the_installed_vllm_is_the_newest_tested(newest):
    assert newest.version == NEWEST_TESTED
    assert (ROOT / "scripts/constraints.txt").read_text().split() == [f"vllm=={NEWEST_TESTED}"]


def test_run_all_on_the_old_release_shows_the_padding_bug(tmp_path):
    reports = {kind: tmp_path / f"report.{kind}" for kind in ("json", "junit", "markdown")}
    options = [word for kind, path in reports.items() for word in (f"--{kind}", path)]
    finished = cli("run-all", *shipped.CORE, "--vllm", OLD, *options, env={"EHS_REPRO_TRACE": "1"})

    assert finished.returncode == 1
    report = json.loads(reports["json"].read_text())
    assert (report["schema"], report["vllm"]) == (1, OLD)
    eager, current, masked, *_ = results = report["results"]
    assert [r["verdict"] for r in results] == ["pass", "fail", "pass", "pass", "pass"]
    assert [r["max_abs_diff"] for r in results] == [0, 10, 0, 0, 0]
    assert eager["requests"][0]["last_row_sum"] == 4352
    assert eager["requests"][0]["hidden_states_shape"] == [64, 3, 256]
    assert (current["mismatch_requests"], current["num_gpu_blocks_override"]) == ([0], 5)
    damaged = current["requests"][0]
    assert (damaged["mismatch_rows"], damaged["last_row_sum"]) == ([63], 0)
    assert (current["mask_padding"], masked["mask_padding"]) == (False, True)
    (finding,) = current["findings"]
    assert finding["source"].startswith("vllm/model_executor/models/extract_hidden_states.py:")
    assert finding["message"].startswith(
        "request 0, row 63: the saved hidden states are all zeros. "
        "Step 0 wrote 64 padding rows (slot mapping -1) over this row in cache slot 79"
    )
    assert current["log"] in finished.stdout
    assert (
        "[EHS_REPRO] case=graph-current step=0 real_rows=64 padding_rows=64 last_slot=79 "
        "real_rows_aimed=1 padding_rows_aimed=64 rows_stored=65 sum_before=0.0 sum_after=0.0"
    ) in finished.stdout
    assert json.loads(finished.stdout.splitlines()[-1].removeprefix(ALL_RESULTS)) == results
    assert ElementTree.parse(reports["junit"]).find("testsuite").get("failures") == "1"
    assert "| graph-current | fail | 10.0 | req 0 row 63 | 0.0 |" in reports["markdown"].read_text()


def test_case_draws_the_damaged_slot_and_accepts_a_known_failure(warm_cli):
    finished = warm_cli("case", "graph-current", "--vllm", OLD, "--expect-known")
    assert finished.returncode == 0
    assert "block    4      64  aaaaaaaaaaaaaaaX  request 0" in finished.stdout


def test_run_all_on_the_newest_release_passes_and_names_the_open_cases():
    finished = cli("run-all", "--slow", "--json", "-")
    assert finished.returncode == 0, finished.stderr
    results = {result["case"]: result for result in json.loads(finished.stdout)["results"]}
    skipped = {name for name, result in results.items() if result["verdict"] == "skip"}
    assert skipped == {
        "mamba-block-index",
        *("race-async-buffers", "repeated-tokens", "runner-v1", "stale-placeholders"),
    }
    assert all(r["max_abs_diff"] == 0 for name, r in results.items() if name not in skipped)
    assert results["graph-current"]["num_gpu_blocks_override"] == 6
    assert results["max-len-boundary"]["requests"][0]["hidden_states_shape"] == [64, 3, 256]
    assert all(results[name]["peak_memory_mb"] < 2000 for name in shipped.CORE)
    assert "abort-mid-prefill" not in results
    assert "not run without --open: abort-last-block, abort-mid-prefill," in finished.stderr


@pytest.mark.parametrize(("patch", "diff"), [("change-value", 1), ("nan-value", None)])
def test_eager_fails_when_a_saved_value_changes(vllm, patch, diff):
    result = vllm.run("eager", patch)
    assert (result.verdict, result.max_abs_diff) == ("fail", diff)
    assert {row for request in result.requests for row in request.mismatch_rows} == {0}


def test_graph_current_fails_on_the_newest_release_with_the_fix_undone(newest):
    result = newest.run("graph-current", "unclamp-padding")
    assert (result.verdict, result.mismatch_requests) == ("fail", [1])
    (finding,) = result.findings
    assert (finding.kind, finding.cause, finding.rows) == ("padding", "padding-write", [15])


def test_graph_masked_fails_without_its_patch(old):
    assert old.run("graph-masked", own_patches=False).max_abs_diff == 10


def test_max_len_boundary_fails_when_the_short_step_changes_a_token(vllm):
    result = vllm.run("max-len-boundary", "change-last-token")
    assert (result.verdict, result.findings[0].kind) == ("fail", "wrong-tokens")


def test_block_table_overflow_fails_with_the_clamp_undone(vllm):
    result = vllm.run("block-table-overflow", "unclamp-lookahead")
    assert result.verdict == "fail"
    assert "holds 9 blocks" in result.reason
    assert "has room for only 8." in result.reason


def test_case_whose_condition_does_not_occur_is_an_error(newest, write):
    text = (shipped.CASES / "eager.toml").read_text().replace("full-cache", "padded-write")
    result = newest.run(write("unpadded.toml", text))
    assert (result.verdict, result.max_abs_diff) == ("error", None)
    assert "padded-write" in result.reason
