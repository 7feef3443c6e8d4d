"""Real drafters: each oracle is seen to fail, and users' drafters get an answer."""

import json
import subprocess
import sys

import pytest

from ehs_repro.catalog.drafters import scaled_down_ids
from ehs_repro.catalog.loading import load_case
from ehs_repro.errors import InputError

from .helpers import SCRIPTS, assert_refused, with_speculators

RIGHT = {"lossless": "right", "invariant": "right", "parity": "right"}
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
        ("eagle", RIGHT),
        ("draft_model", {"lossless": "right", "invariant": "right"}),
        ("ngram", {"lossless": "right"}),
    ],
)
def test_a_method_is_lossless_whatever_is_accepted(vllm, write, method, oracles):
    result = vllm.run(write("case.toml", case_text(f'method = "{method}"')))
    assert (result.verdict, result.oracles) == ("pass", oracles), result.reason


def test_parallel_drafting_runs_where_vllm_has_it(old, newest, write):
    case = write("case.toml", case_text('method = "eagle3", settings.parallel_drafting = true'))
    assert old.run(case).oracles == RIGHT
    assert newest.judged(case, newest.run(case)).verdict == "skip"


def test_drafts_are_the_same_after_a_preemption_and_past_the_drafters_limit(vllm, write):
    needs = 'needs = ["preemption", "past-drafters-limit", "drafts-accepted"]'
    engine = "max_model_len = 32\nnum_gpu_blocks_override = 4"
    text = case_text(
        'method = "eagle3", max_model_len = 20', engine=engine, requests=[(10, 13)] * 2, needs=needs
    )
    result = vllm.run(write("case.toml", text))
    assert (result.verdict, result.oracles) == ("pass", RIGHT), result.reason


def test_a_hybrid_target_has_its_own_drafter(newest, write):
    text = case_text(
        'method = "mtp"',
        "Qwen3NextForCausalLM",
        requests=[(4, 3)],
        needs='needs = ["hybrid-cache"]',
    )
    result = newest.run(write("case.toml", text))
    assert (result.drafter, result.oracles) == ("Qwen3NextMTP", RIGHT), result.reason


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
def test_a_fault_is_caught_though_the_tokens_are_right(
    newest, write, name, oracle, detail, depth, words
):
    result = newest.run(write("case.toml", case_text('method = "eagle3"')), fault(write, name))
    assert (result.oracles["lossless"], result.oracles[oracle]) == ("right", "wrong"), result.reason
    assert (result.findings[0].detail, result.findings[0].depth) == (detail, depth)
    assert words in result.reason


def test_a_wrong_draft_that_is_accepted_is_not_lossless(newest, write):
    result = newest.run(
        write("case.toml", case_text('method = "eagle3"')), fault(write, "drafts_not_verified")
    )
    assert result.oracles["lossless"] == "wrong", result.reason


def test_a_drafter_that_is_not_seen_gives_no_verdict(newest, write):
    blind = (
        "from ehs_repro.worker.observers.recorded_launches import TensorRecorder\n"
        "TensorRecorder.note = lambda *given: None"
    )
    result = newest.run(
        write("case.toml", case_text('method = "eagle3"')), write("blind.py", blind)
    )
    assert (result.verdict, result.cause) == ("error", "no-evidence")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Drafters that speculators wrote, and how far the harness's model of each is from its own."""
    packages, folder = tmp_path_factory.mktemp("packages"), tmp_path_factory.mktemp("trained")
    printed = subprocess.check_output(
        [sys.executable, SCRIPTS / "speculators_parity.py", folder],
        env=with_speculators(packages),
    )
    return folder, json.loads(printed.splitlines()[-1])


@pytest.mark.engine
def test_speculators_own_checkpoints_agree_with_the_harness_and_with_vllm(trained, warm_cli):
    folder, errors = trained
    assert len(errors) == 4
    assert max(errors.values()) < 1e-5
    names = [str(folder / name) for name in ("eagle3", "dflash")]
    finished = warm_cli("models", *names, "--target", folder / "target", "--json", "-")
    eagle3, dflash = json.loads(finished.stdout)["results"]
    assert (eagle3["case"], eagle3["oracles"]) == (names[0], RIGHT), eagle3["reason"]
    assert {"tensor-ranks", "prefix-hit", "graph-replay"} <= set(eagle3["edges"])
    assert {finding["bug"] for finding in dflash["findings"]} == {"full-layers-causal"}


@pytest.fixture
def eagle3_config(write):
    def written(**keys):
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

    return written


@pytest.mark.engine
def test_check_tries_the_users_drafter_and_says_that_vllm_guesses(
    warm_cli, qwen, eagle3_config, tmp_path
):
    drafts = {"method": "eagle3", "model": str(eagle3_config()), "num_speculative_tokens": 2}
    line = [qwen, "--enforce-eager", "--speculative-config", json.dumps(drafts)]
    options = ["--scaled-only", "--time", 1]
    finished = warm_cli("check", *options, "--out", tmp_path, "--json", "-", "--", *line)
    report = json.loads(finished.stdout)
    assert (report["answer"], report["oracles"], report["deployed"]) == ("safe", RIGHT, True), (
        finished.stderr
    )
    assert any("names no layer ids, so vLLM guessed" in each for each in report["changes"])


@pytest.mark.engine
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
def test_a_drafter_that_does_not_fit_is_refused(warm_cli, qwen, eagle3_config, keys, words):
    assert_refused(warm_cli("models", eagle3_config(**keys), "--target", qwen), words)


@pytest.mark.parametrize(
    ("ids", "depth", "shrunk"),
    [
        ([2, 18, 33], 36, ([2, 4, 5], 8)),
        ([1, 17, 32], 36, ([1, 3, 5], 8)),
        ([0, 9, 36], 36, ([0, 1, 8], 8)),
        ([2, 10, 18, 26, 34], None, ([1, 3, 5, 7, 9], 10)),
    ],
)
def test_shrunk_ids_keep_their_ends_and_whether_they_are_the_usual_ones(ids, depth, shrunk):
    assert scaled_down_ids(ids, depth) == shrunk


def test_a_weightless_model_has_no_real_drafter(write):
    with pytest.raises(InputError, match="name an architecture as the model"):
        load_case(str(write("case.toml", case_text('method = "mtp"', model="stamped"))))
