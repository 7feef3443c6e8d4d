"""Every other shipped case is seen to fail: on the old release, or with a planted fault."""

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.catalog.fixes import fix_trials
from ehs_repro.catalog.loading import shipped_cases
from ehs_repro.targets import NEWEST_TESTED

from .helpers import OLD, SCRIPTS, cli

FAIL_ON_OLD = {file.name for file in shipped_cases() if file.bugs_on(OLD)}
PLANTED = [
    ("newest", "abort-queued", "shift-rows", "shifted"),
    ("newest", "block-reuse", "skip-reused-slots", "leftover"),
    ("newest", "chunked-prefill", "shift-rows", "shifted"),
    ("newest", "gdn-partial-group", "whole-groups-only", "stale-state"),
    ("old", "gdn-partial-group-padded", "whole-groups-only", "stale-state"),
    ("old", "layer-ids-graph", "final-state-early", "other-layer"),
    ("old", "mamba-block-index", "stale-state-index", "stale-index"),
    ("old", "mamba-padding", "stale-state-index", "stale-index"),
    ("newest", "mamba-padding", "stale-state-index", "stale-index"),
    ("newest", "output-tokens", "drop-draft-row", "zeros"),
    ("newest", "preemption", "skip-reused-slots", "other-request"),
    ("old", "runner-v1", "shift-rows", "shifted"),
    ("newest", "runner-v2", "shift-rows", "shifted"),
    ("newest", "abort-decoding", "abort-reverses-blocks", "shifted"),
    ("newest", "block-reuse", "half-twice", "wrong-values"),
    ("newest", "block-reuse", "float16-states", "wrong-format"),
    ("newest", "block-reuse", "float-ids", "wrong-format"),
    ("newest", "block-reuse", "extra-file", "stray-file"),
    ("newest", "block-reuse", "early-unlock", "unfinished-file"),
    ("newest", "block-reuse", "remove-lock", "missing-lock"),
    ("newest", "repeated-block", "hash-block-alone", "wrong-context"),
    ("old", "padding-as-prefill", "idle-rows-prefill", "stale-index"),
    ("newest", "tensor-ranks", "lose-all-reduce", "wrong-values"),
    ("newest", "sequence-parallel", "own-shard-twice", "shifted"),
    ("newest", "idle-data-rank", "stale-dummy-slots", "padding"),
    ("newest", "data-rank-padding", "shift-rows", "shifted"),
    ("newest", "hybrid-own-process", "engine-block-size", "exception"),
    ("newest", "pipeline-stages", "accept-stages", "exception"),
    ("newest", "server", "half-twice", "wrong-values"),
    ("newest", "storage-full", "keep-lock-on-error", "lock-held"),
    ("newest", "storage-forbidden", "leave-empty-file", "unfinished-file"),
    ("newest", "race-arrivals", "skip-stream-wait", "stream-race"),
    *(
        ("newest", f"image-{name}", "shift-rows", "shifted")
        for name in ("gemma4", "qwen25-vl", "qwen3-vl")
    ),
]
CONDITIONAL = [
    "draft-shape",
    "fp8-cache",
    "hybrid-extraction",
    "hybrid-prefix",
    "last-chunk",
    "no-new-block",
]


def test_no_case_goes_without_a_test_that_makes_it_fail():
    covered = {*shipped.CORE, *FAIL_ON_OLD, *CONDITIONAL, *(case for _, case, _, _ in PLANTED)}
    assert {file.name for file in shipped_cases() if not file.is_open} <= covered


def test_the_old_release_fails_exactly_as_recorded(old):
    files = [file for file in shipped_cases() if not file.case.slow or file.name in FAIL_ON_OLD]
    results = old.run_all([old.job(file.name) for file in files])
    judged = {name: old.judged(name, result) for name, result in results.items()}
    assert {name for name, result in judged.items() if result.accepted} == FAIL_ON_OLD
    others = [r for r in judged.values() if not r.accepted and r.verdict not in ("pass", "skip")]
    assert [(result.case, result.reason) for result in others] == []
    assert "does not support chunked prefill" in judged["chunked-prefill"].reason
    assert "consumed 26 tokens, not 30" in judged["gdn-stale-state"].reason
    assert "8 rows were saved for 40 tokens" in judged["prefix-hit"].reason
    assert judged["late-arrival"].requests[1].mismatch_rows == list(range(20))
    assert judged["layer-ids"].requests[0].column_layers == [4, 2, 4]
    assert "4 of 5 tokens, in a padded batch" in judged["gdn-partial-group-padded"].notes[0]


@pytest.mark.parametrize("name", [file.name for file in shipped_cases() if file.is_open])
def test_an_open_case_fails_on_the_newest_release(newest, name):
    assert newest.judged(name, newest.run(name)).accepted


@pytest.mark.parametrize(
    ("release", "trial"),
    [
        pytest.param(fixture, trial, id=f"{trial.bug.name}-{release}")
        for fixture, release in (("old", OLD), ("newest", NEWEST_TESTED))
        for trial in fix_trials(release)
    ],
)
def test_a_fix_turns_its_case_to_pass(request, release, trial):
    """`scripts/bench fixes` does the same on the first and last release that has each bug."""
    result = request.getfixturevalue(release).run(trial.file.name, *trial.patches)
    assert result.verdict == "pass", result.reason


def test_the_oldest_release_overflows_its_block_table_as_was_reported():
    finished = cli("case", "block-table-overflow", "--vllm", "0.5.0")
    assert finished.returncode == 1, finished.stdout + finished.stderr
    assert "from shape (513,) into shape (512,)" in finished.stdout


def test_a_known_bug_does_not_excuse_another(old):
    judged = old.judged("graph-current", old.run("graph-current", "float-ids"))
    assert (judged.expectation, judged.findings[0].kind) == ("different", "wrong-format")


def test_embeddings_on_runner_v1_need_two_fixes(old):
    result = old.run("prompt-embeds", "placeholder-token")
    assert {finding.bug for finding in result.findings} == {"embeddings-save-no-rows"}


def test_an_early_unlock_is_caught_every_time(newest):
    jobs = [
        newest.job("eager", "early-unlock").model_copy(update={"name": str(n)}) for n in range(8)
    ]
    kinds = [[each.kind for each in r.findings] for r in newest.run_all(jobs, at_once=4).values()]
    assert kinds == [["unfinished-file"] * 2] * 8


@pytest.mark.parametrize(("release", "case", "patch", "kind"), PLANTED)
def test_a_planted_fault_is_caught(request, release, case, patch, kind):
    result = request.getfixturevalue(release).run(case, patch)
    assert result.verdict == "fail", result.reason
    assert kind in {finding.kind for finding in result.findings}


@pytest.mark.parametrize("case", CONDITIONAL)
def test_a_fault_that_needs_a_cases_condition_is_caught_by_that_case(newest, write, case):
    text = f"FAULT = {case!r}\n" + (SCRIPTS / "conditional_faults.py").read_text()
    results = newest.run_all(
        [newest.job(name, write("fault.py", text)) for name in (case, "eager")]
    )
    assert (results[case].verdict, results["eager"].verdict) == ("fail", "pass"), results[
        case
    ].reason


def test_layer_ids_says_which_layer_each_column_holds(newest):
    result = newest.run("layer-ids")
    assert (result.max_abs_diff, result.requests[0].column_layers) == (0, [0, 2, 4])
    assert 0 < result.raw_abs_diff < result.tolerance / 10
    assert "lm_head(norm(last column)) gives the model's logits." in result.notes


def test_layer_ids_says_that_the_final_state_is_one_layer_early(newest):
    result = newest.run("layer-ids", "final-state-early")
    assert "one layer early" in result.reason
    assert result.findings[-1].kind == "wrong-logits"


def test_gdn_reports_the_short_group(vllm):
    assert "a short group: 4 of 5 tokens" in vllm.run("gdn-partial-group").notes[0]
