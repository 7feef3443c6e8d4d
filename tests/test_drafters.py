"""Speculative decoding with real drafters: each check catches a fault, and users' drafters run.

The three checks are "lossless" (the output equals the target model's), "invariant" (drafts do not
depend on batching or engine settings) and "parity" (the drafter gets the correct inputs, and its
logits match a reference).
"""

import json
import subprocess
import sys

import pytest

from ehs_repro.catalog.drafters import scaled_down_ids
from ehs_repro.catalog.loading import load_case
from ehs_repro.errors import InputError

from .helpers import SCRIPTS, assert_refused, with_speculators

ALL_CORRECT = {"lossless": "right", "invariant": "right", "parity": "right"}
DRAFT_OUTCOMES = 'needs = ["drafts-accepted", "drafts-rejected", "drafts-mixed"]'


def case_text(
    drafts, model="LlamaForCausalLM", engine="", requests=((6, 9),), needs=DRAFT_OUTCOMES
):
    text = f'model = "{model}"\n{needs}\ndrafts = {{ tokens = 3, {drafts} }}\n'
    text += f"[engine]\nenforce_eager = true\n{engine}\n"
    return text + "".join(
        f"[[requests]]\nprompt_len = {n}\nmax_tokens = {m}\n" for n, m in requests
    )


def fault(write, name):
    text = (SCRIPTS / "drafter_faults.py").read_text()
    return write("fault.py", f"{text}\n{name}()\n")


@pytest.mark.parametrize(
    ("method", "oracles"),
    [
        ("eagle", ALL_CORRECT),
        ("draft_model", {"lossless": "right", "invariant": "right"}),
        ("ngram", {"lossless": "right"}),
    ],
)
def test_each_method_is_lossless_with_accepted_and_rejected_drafts(vllm, write, method, oracles):
    result = vllm.run(write("case.toml", case_text(f'method = "{method}"')))
    assert (result.verdict, result.oracles) == ("pass", oracles), result.reason


@pytest.mark.parametrize("method", ["suffix", "ngram_gpu"])
def test_lookup_methods_are_lossless(newest, write, method):
    result = newest.run(write("case.toml", case_text(f'method = "{method}"')))
    assert (result.verdict, result.oracles) == ("pass", {"lossless": "right"}), result.reason


def test_dspark_passes_unless_its_markov_head_is_left_out(newest, write):
    case = write("case.toml", case_text('method = "dspark"', "Qwen3ForCausalLM"))
    assert newest.run(case).oracles == ALL_CORRECT
    without_bias = (
        "from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead as Head\n"
        "original = Head.bias\n"
        "Head.bias = lambda *given: original(*given) * 0"
    )
    result = newest.run(case, write("fault.py", without_bias))
    assert result.oracles == ALL_CORRECT | {"parity": "wrong"}, result.reason


def test_drafter_is_not_passed_if_vllm_loads_another_class(newest, write):
    drafts = 'method = "mtp", drafter = "Qwen3NextMTP"'
    result = newest.run(write("case.toml", case_text(drafts, "Ernie4_5_MoeForCausalLM")))
    assert result.errored
    assert "vLLM loaded ErnieMTP" in result.reason


def test_parallel_drafting_runs_where_vllm_supports_it(old, newest, write):
    case = write("case.toml", case_text('method = "eagle3", settings.parallel_drafting = true'))
    assert old.run(case).oracles == ALL_CORRECT
    assert newest.judged(case, newest.run(case)).verdict == "skip"


def test_drafts_are_the_same_after_a_preemption_and_past_the_drafters_limit(vllm, write):
    needs = 'needs = ["preemption", "past-drafters-limit", "drafts-accepted"]'
    engine = "max_model_len = 32\nnum_gpu_blocks_override = 4"
    text = case_text(
        'method = "eagle3", max_model_len = 20', engine=engine, requests=[(10, 13)] * 2, needs=needs
    )
    result = vllm.run(write("case.toml", text))
    assert (result.verdict, result.oracles) == ("pass", ALL_CORRECT), result.reason


def test_mtp_drafter_runs_with_a_hybrid_target_model(newest, write):
    text = case_text(
        'method = "mtp"',
        "Qwen3NextForCausalLM",
        requests=[(4, 3)],
        needs='needs = ["hybrid-cache"]',
    )
    result = newest.run(write("case.toml", text))
    assert (result.drafter, result.oracles) == ("Qwen3NextMTP", ALL_CORRECT), result.reason


@pytest.mark.parametrize(
    ("name", "oracle", "detail", "depth", "words"),
    [
        ("layer_id_off_by_one", "parity", "hidden-state", 1, "fed the layer ids [2, 3, 4]"),
        ("columns_swapped", "parity", "hidden-state", 1, "fed the layer ids [4, 3, 1]"),
        ("positions_off_by_one", "parity", "position", 2, "position 6 has position id 5"),
        ("rejected_entry_kept", "invariant", "cache-slot", 1, "alone in eager mode"),
        ("vocabulary_map_ignored", "parity", None, 1, "vocabulary map"),
    ],
)
def test_drafter_fault_is_caught_although_the_output_tokens_are_correct(
    newest, write, name, oracle, detail, depth, words
):
    result = newest.run(write("case.toml", case_text('method = "eagle3"')), fault(write, name))
    assert (result.oracles["lossless"], result.oracles[oracle]) == ("right", "wrong"), result.reason
    assert (result.findings[0].detail, result.findings[0].depth) == (detail, depth)
    assert words in result.reason


def test_accepting_a_wrong_draft_fails_the_lossless_check(newest, write):
    result = newest.run(
        write("case.toml", case_text('method = "eagle3"')), fault(write, "drafts_not_verified")
    )
    assert result.oracles["lossless"] == "wrong", result.reason


def test_unobserved_drafter_gives_no_verdict(newest, write):
    disables_recorder = (
        "from ehs_repro.worker.observers.recorded_launches import TensorRecorder\n"
        "TensorRecorder.note = lambda *given: None"
    )
    result = newest.run(
        write("case.toml", case_text('method = "eagle3"')), write("blind.py", disables_recorder)
    )
    assert (result.verdict, result.cause) == ("error", "no-evidence")


@pytest.fixture(scope="module")
def speculators_drafters(tmp_path_factory):
    """A folder of drafters saved by speculators, and the reference's relative error for each."""
    packages, folder = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("trained")
    printed = subprocess.check_output(
        [sys.executable, SCRIPTS / "speculators_parity.py", folder],
        env=with_speculators(packages),
    )
    return folder, json.loads(printed.splitlines()[-1])


@pytest.mark.engine
@pytest.mark.sweep
def test_speculators_checkpoints_agree_with_the_reference_and_run_in_vllm(
    speculators_drafters, warm_cli
):
    folder, errors = speculators_drafters
    assert len(errors) == 6
    assert max(errors.values()) < 1e-5
    names = [str(folder / name) for name in ("eagle3", "dflash")]
    finished = warm_cli("models", *names, "--target", folder / "target", "--json", "-")
    eagle3, dflash = json.loads(finished.stdout)["results"]
    assert (eagle3["case"], eagle3["oracles"]) == (names[0], ALL_CORRECT), eagle3["reason"]
    assert {"tensor-ranks", "prefix-hit", "graph-replay"} <= set(eagle3["edges"])
    assert {finding["bug"] for finding in dflash["findings"]} == {"full-layers-causal"}


@pytest.fixture
def eagle3_config(write):
    def write_config(**keys):
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
        }
        config |= {
            "hidden_size": 4096,
            "vocab_size": 151936,
            "draft_vocab_size": 32000,
            "rope_scaling": None,
        }
        config |= {"intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
        return write("drafter/config.json", json.dumps(config | keys)).parent

    return write_config


@pytest.mark.engine
def test_check_runs_the_users_drafter_and_reports_guessed_layer_ids(
    warm_cli, qwen, eagle3_config, tmp_path
):
    drafts = {"method": "eagle3", "model": str(eagle3_config()), "num_speculative_tokens": 2}
    serve = [qwen, "--enforce-eager", "--speculative-config", json.dumps(drafts)]
    options = ["--scaled-only", "--time", 1]
    finished = warm_cli("check", *options, "--out", tmp_path, "--json", "-", "--", *serve)
    report = json.loads(finished.stdout)
    assert (report["answer"], report["oracles"], report["deployed"]) == (
        "safe",
        ALL_CORRECT,
        True,
    ), finished.stderr
    assert any("names no layer ids, so vLLM guessed" in each for each in report["changes"])


@pytest.mark.engine
@pytest.mark.sweep
def test_hunt_finds_a_fault_that_needs_a_batch(warm_cli, write, tmp_path):
    options = ["--patch", fault(write, "needs_a_batch"), "--seed", 2, "--workloads", 2, "--jobs", 1]
    finished = warm_cli("hunt", "--drafters", *options, "--out", tmp_path / "found")
    assert finished.returncode == 1, finished.stdout + finished.stderr
    saved = [load_case(str(path)).case for path in (tmp_path / "found").glob("unstable-drafts*")]
    assert min(len(case.requests) for case in saved) == 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (
            {"eagle_aux_hidden_state_layer_ids": [2, 16, 40]},
            "names layer id 40, but the target model has ids 0 to 32",
        ),
        ({"eagle_aux_hidden_state_layer_ids": "2,16"}, "must be a list of layer ids"),
        ({"hidden_size": 2048}, "expects hidden size 2048, but the target model's is 4096"),
        ({"architectures": ["NoSuchEagle3"]}, "cannot build the drafter NoSuchEagle3"),
    ],
)
def test_drafter_that_does_not_fit_the_target_model_is_refused(
    warm_cli, qwen, eagle3_config, keys, words
):
    assert_refused(warm_cli("models", eagle3_config(**keys), "--target", qwen), words)


@pytest.mark.parametrize(
    ("ids", "depth", "scaled_down"),
    [
        ([2, 18, 33], 36, ([2, 4, 5], 8)),
        ([1, 17, 32], 36, ([1, 3, 5], 8)),
        ([0, 9, 36], 36, ([0, 1, 8], 8)),
        ([2, 10, 18, 26, 34], None, ([1, 3, 5, 7, 9], 10)),
    ],
)
def test_scaled_down_ids_preserve_first_last_and_default_ids(ids, depth, scaled_down):
    assert scaled_down_ids(ids, depth) == scaled_down


def test_real_drafter_with_a_weightless_model_is_refused(write):
    with pytest.raises(InputError, match="name an architecture as the model"):
        load_case(str(write("case.toml", case_text('method = "mtp"', model="stamped"))))
