"""Every shipped case can fail, through a recorded vLLM bug or an injected fault.

The recorded fixes are tested here too. The five core cases are in test_core_cases.py.
"""

import pytest

from ehs_repro.catalog import shipped
from ehs_repro.catalog.fixes import fix_checks
from ehs_repro.catalog.loading import shipped_cases
from ehs_repro.installations import NEWEST_TESTED

from .helpers import OLD, SCRIPTS, SMALL_CASE, cli
from .test_requests import BLOCK_HASH_FAULTS

FAIL_ON_OLD = {file.name for file in shipped_cases() if file.bugs_on(OLD)}
# Each row is (release fixture, case, fault, expected kind of finding). The fault shows only under a
# condition that its case creates, so a single short request still passes with it.
CASE_SPECIFIC_FAULTS = [
    ("newest", "block-reuse", "skip-reused-slots", "leftover"),
    ("newest", "gdn-partial-group", "whole-groups-only", "stale-state"),
    ("old", "gdn-partial-group-padded", "whole-groups-only", "stale-state"),
    ("old", "mamba-block-index", "stale-state-index", "stale-index"),
    ("old", "mamba-padding", "stale-state-index", "stale-index"),
    ("newest", "mamba-padding", "stale-state-index", "stale-index"),
    ("newest", "forbidden-path", "obey-any-path", "forbidden-path"),
    ("newest", "output-tokens", "drop-draft-row", "zeros"),
    ("newest", "preemption", "skip-reused-slots", "other-request"),
    ("newest", "abort-decoding", "abort-reverses-blocks", "shifted"),
    ("newest", "repeated-block", "hash-block-alone", "wrong-context"),
    ("old", "padding-as-prefill", "idle-rows-prefill", "stale-index"),
    ("newest", "tensor-ranks", "lose-all-reduce", "wrong-values"),
    ("newest", "sequence-parallel", "own-shard-twice", "shifted"),
    ("newest", "idle-data-rank", "stale-dummy-slots", "padding"),
    ("newest", "hybrid-own-process", "engine-block-size", "exception"),
    ("newest", "pipeline-stages", "accept-stages", "exception"),
    ("newest", "storage-full", "keep-lock-on-error", "lock-held"),
    ("newest", "storage-forbidden", "leave-empty-file", "unfinished-file"),
    ("newest", "race-arrivals", "skip-stream-wait", "stream-race"),
    ("newest", "offload-store-race", "skip-store-wait", "stream-race"),
    ("newest", "offload-native", "reverse-loaded-blocks", "wrong-tokens"),
    ("newest", "offload-extraction", "reverse-loaded-blocks", "shifted"),
    # A name that starts with "@" selects a fault from scripts/conditional_faults.py.
    ("newest", "draft-shape", "@decode", "exception"),
    ("newest", "fp8-cache", "@fp8-cache", "nan"),
    ("newest", "hybrid-extraction", "@cache-groups", "zeros"),
    ("old", "layer-ids-graph", "@padding", "wrong-values"),
    ("newest", "race-draft-settings", "@output-copy", "stream-race"),
    ("newest", "hybrid-prefix", "@recurrent-prefix", "stale-state"),
    ("newest", "last-chunk", "@chunk-inside-a-block", "exception"),
    ("newest", "no-new-block", "@step-inside-a-block", "exception"),
    ("newest", "abort-queued", "@never-scheduled", "exception"),
    ("newest", "chunked-prefill", "@later-chunk", "exception"),
    ("old", "runner-v1", "@padding", "shifted"),
    ("newest", "runner-v2", "@padding", "shifted"),
    ("newest", "data-rank-padding", "@padding", "shifted"),
    ("newest", "server", "@chat", "exception"),
    ("newest", "lora-batch", "@one-adapter", "wrong-values"),
    ("newest", "int8-cache", "@int8-scales", "wrong-logits"),
    ("newest", "drafter-sampling", "@penalties", "wrong-tokens"),
    ("newest", "image-gemma4", "@image", "wrong-values"),
    ("newest", "image-qwen25-vl", "@image", "wrong-values"),
    ("newest", "image-qwen3-vl", "@image", "wrong-values"),
    ("newest", "gdn-mixed", "@gdn-later-chunk", "stale-state"),
    ("newest", "gdn-mixed-drafts", "@gdn-drafts-beside-prompts", "stale-state"),
    ("newest", "gdn-mixed-drafts", "@gdn-missing-row", "bad-metadata"),
    ("newest", "two-ranks", "@reader-ignores-lock", "unfinished-file"),
    ("newest", "mixed-traffic", "@lock-file-kept", "leak"),
    ("newest", "gdn-prefix-h100", "@recurrent-prefix", "stale-state"),
    ("newest", "mamba-mixed", "@padding-lengths", "bad-metadata"),
    ("newest", "mamba-mixed-drafts", "@mamba-later-chunk", "stale-state"),
    ("newest", "mamba-prefix-drafts", "@recurrent-prefix", "stale-state"),
    ("newest", "image-pair", "@second-image", "false-prefix-hit"),
    ("newest", "image-drafts", "@aborted-prefill", "leak"),
    ("newest", "mixed-drafts", "@preempted-progress", "wrong-tokens"),
    ("newest", "mixed-traffic", "@kept-event", "leak"),
    ("newest", "no-leaks", "@kept-event", "leak"),
    ("newest", "priority-drafts", "@priority-victim", "exception"),
    ("newest", "draft-model-budget", "@draft-slots", "exception"),
    ("newest", "two-ranks", "@every-rank-reports", "leak"),
    ("newest", "two-ranks", "@every-rank-writes", "unfinished-file"),
    ("newest", "sliding-window", "@freed-block-in-table", "bad-metadata"),
    ("newest", "pipeline-graphs", "@stage-output", "wrong-tokens"),
    ("newest", "mtp-modules", "@short-last-chunk", "unstable-drafts"),
    ("newest", "mamba-prefix-drafts", "@state-of-this-step", "stale-state"),
    ("newest", "mixed-traffic", "@first-block-as-parent", "bad-schedule"),
    ("newest", "drafts-hit-at-limit", "@padded-past-the-limit", "bad-schedule"),
    ("newest", "mtp-modules", "@one-token-hashed-ahead", "false-prefix-hit"),
    ("newest", "gdn-prefix-drafts-h100", "@drafts-as-checkpoint-rows", "stale-state"),
    ("newest", "data-rank-drafts", "@dummy-block-table", "bad-metadata"),
    ("newest", "data-rank-dummies", "@dummy-block-table", "bad-metadata"),
    ("newest", "sliding-window", "@window-freed-early", "wrong-values"),
    ("newest", "uneven-dummies", "@uneven-dummy-lengths", "bad-metadata"),
    ("newest", "mixed-traffic", "@stale-padding-mask", "bad-metadata"),
    ("newest", "no-locks", "@folder-made-only-with-lock", "missing-file"),
    ("newest", "mamba-mixed-drafts", "@lone-decode", "bad-metadata"),
    ("newest", "gdn-mixed-drafts", "@uncounted-decodes", "bad-metadata"),
    ("newest", "preempt-resume", "@last-block-refused", "hang"),
    ("newest", "data-rank-drafts", "@dummy-padding-lengths", "bad-metadata"),
    ("newest", "gdn-mixed", "@long-chunks", "bad-schedule"),
    ("newest", "image-drafts", "@preempted-images", "bad-schedule"),
    ("newest", "sliding-window", "@window-never-freed", "bad-schedule"),
    ("newest", "mixed-drafts", "@eos-ignored", "wrong-stop"),
    ("newest", "offload-abort", "@load-beside-a-write", "stream-race"),
    ("newest", "window-drafts", "@window-freed-in-flight", "bad-schedule"),
    ("newest", "window-drafts", "@window-admitted-whole", "hang"),
    ("newest", "image-whole-prompts", "@split-by-encoder-cache", "bad-schedule"),
    ("newest", "offload-drafts", "@lookahead-while-loading", "bad-schedule"),
    ("newest", "offload-drafts", "@loads-reserve-nothing", "hang"),
    ("newest", "watermark", "@watermark-adds-blocks", "exception"),
    ("newest", "mixed-traffic", "@kept-file-deleted", "missing-file"),
    ("newest", "gdn-mixed", "@decodes-counted-twice", "bad-metadata"),
    ("newest", "dynamic-drafts", "@dynamic-drafts", "exception"),
    ("newest", "data-rank-dummies", "@own-path-ignored", "missing-file"),
    ("newest", "no-locks", "@needless-lock", "stray-file"),
    ("newest", "sliding-window", "@window-of-first-group", "bad-metadata"),
    ("newest", "uneven-dummies", "@dummy-past-the-limit", "bad-schedule"),
    ("newest", "uneven-dummies", "@dummy-logits", "bad-metadata"),
    ("newest", "gdn-mixed", "@staged-past-the-graph", "exception"),
    ("newest", "offload-hybrid", "@recurrent-prefix", "stale-state"),
    ("newest", "draft-model-chunks", "@draft-slots", "bad-schedule"),
    ("newest", "mamba-partial-hit", "@clipped-draft-padding", "exception"),
    ("newest", "prefix-replay", "@replay-counted-twice", "bad-schedule"),
    ("newest", "dflash-padding", "@rows-of-earlier-batch", "bad-metadata"),
]
UNCONDITIONAL_FAULTS = {
    "shift-rows": "shifted",
    "half-twice": "wrong-values",
    "float16-states": "wrong-format",
    "float-ids": "wrong-format",
    "extra-file": "stray-file",
    "remove-lock": "missing-lock",
}


def test_every_case_has_a_test_that_makes_it_fail():
    covered = {
        *shipped.CORE,
        *FAIL_ON_OLD,
        *(row[1] for row in (*CASE_SPECIFIC_FAULTS, *BLOCK_HASH_FAULTS)),
    }
    assert {file.name for file in shipped_cases() if not file.is_open} <= covered


@pytest.mark.sweep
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


@pytest.mark.engine
@pytest.mark.parametrize(
    ("release", "check"),
    [
        pytest.param(fixture, check, id=f"{check.bug.name}-{release}")
        for fixture, release in (("old", OLD), ("newest", NEWEST_TESTED))
        for check in fix_checks(release)
    ],
)
def test_each_fix_makes_its_case_pass(request, release, check):
    """`scripts/bench fixes` repeats this on the first and last release that has each bug."""
    result = request.getfixturevalue(release).run(check.file.name, *check.patches)
    assert result.verdict == "pass", result.reason


@pytest.mark.engine
@pytest.mark.sweep
def test_vllm_0_5_0_overflows_its_block_table_as_publicly_reported():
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
    jobs = [newest.job("eager", "early-unlock").changed(name=str(n)) for n in range(8)]
    kinds = [[each.kind for each in r.findings] for r in newest.run_all(jobs, at_once=4).values()]
    assert kinds == [["unfinished-file"] * 2] * 8


@pytest.mark.parametrize(("patch", "kind"), UNCONDITIONAL_FAULTS.items())
def test_a_fault_in_every_file_is_caught(newest, write, patch, kind):
    result = newest.run(write("small.toml", SMALL_CASE), patch)
    assert (result.verdict, kind in {each.kind for each in result.findings}) == ("fail", True)


@pytest.mark.engine
@pytest.mark.parametrize(("release", "case", "patch", "kind"), CASE_SPECIFIC_FAULTS)
def test_case_specific_fault_fails_its_case_but_not_a_simple_request(
    request, write, release, case, patch, kind
):
    if patch.startswith("@"):
        text = (SCRIPTS / "conditional_faults.py").read_text()
        patch = write("fault.py", f"CONDITION = {patch[1:]!r}\n{text}")
    vllm = request.getfixturevalue(release)
    result, control = vllm.run(case, patch), vllm.run(write("small.toml", SMALL_CASE), patch)
    assert (result.verdict, control.verdict) == ("fail", "pass"), (result.reason, control.reason)
    assert kind in {finding.kind for finding in result.findings}


def test_layer_ids_says_which_layer_each_column_holds(newest):
    result = newest.run("layer-ids")
    assert (result.max_abs_diff, result.requests[0].column_layers) == (0, [0, 2, 4])
    assert 0 < result.raw_abs_diff < result.tolerance / 10
    note = (
        "Check passed: applying the final norm and lm_head to the last layer's saved hidden states "
        "reproduces the model's logits."
    )
    assert note in result.notes


def test_layer_ids_says_that_the_final_state_is_one_layer_early(newest):
    result = newest.run("layer-ids", "final-state-early")
    assert "one layer early" in result.reason
    assert result.findings[-1].kind == "wrong-logits"


def test_gdn_reports_the_short_group(vllm):
    assert "a short group: 4 of 5 tokens" in vllm.run("gdn-partial-group").notes[0]
