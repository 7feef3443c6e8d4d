"""`check --drafter` and `audit --drafter`: does the training data fit the drafter when served?"""

import json
import shlex
from pathlib import Path

import pytest
import torch

from ehs_repro.catalog.drafters import read_as_exported
from ehs_repro.check.command_line import CommandLine

from .corpora import WITH_DFLASH
from .helpers import assert_refused, audit, cli
from .servers import extraction_flags

DEPTH, IDS = 12, [3, 5, 8]
BODY = {
    "model_type": "qwen3",
    "num_hidden_layers": 1,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 40960,
    "vocab_size": 151936,
}


def eagle3(ids):
    config = BODY | {"architectures": ["LlamaForCausalLMEagle3"], "model_type": "llama"}
    return config | {"draft_vocab_size": 32000, "eagle_aux_hidden_state_layer_ids": ids}


def dflash(ids):
    block = {"mask_token_id": 151669, "target_layer_ids": [each - 1 for each in ids]}
    return BODY | {"architectures": ["DFlashDraftModel"], "dflash_config": block}


def dspark(ids):
    return {
        "architectures": ["DSparkDraftModel"],
        "speculators_model_type": "dspark",
        "transformer_layer_config": BODY,
        "aux_hidden_state_layer_ids": ids,
        "draft_vocab_size": 32000,
        "mask_token_id": 151669,
        "markov_rank": 32,
        "sample_from_anchor": True,
    }


@pytest.fixture
def check_drafter(warm_cli, write, tmp_path):
    """Return a function that runs `check --drafter`, and returns the exit status and the JSON."""
    model = BODY | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": DEPTH}
    folder = write("model/config.json", json.dumps(model)).parent

    def run(config, extracted):
        drafter = write("drafter.json", json.dumps(config))
        options = ["--scaled-only", "--time", 0, "--card", "l40s", "--out", tmp_path, "--json", "-"]
        serve = [folder, "--enforce-eager", "--no-enable-chunked-prefill"]
        serve += extraction_flags(extracted, "states")
        finished = warm_cli("check", "--drafter", drafter, *options, "--", *serve)
        return finished.returncode, json.loads(finished.stdout)

    return run


def sweep(*values):
    return pytest.param(*values, marks=pytest.mark.sweep)


@pytest.mark.engine
@pytest.mark.parametrize("config", [sweep(eagle3), sweep(dflash), dspark])
def test_drafter_that_is_fed_the_saved_layers_is_safe(check_drafter, config):
    status, report = check_drafter(config(IDS), [*IDS, DEPTH])
    assert (status, report["drafter"]["fed_ids"]) == (0, IDS), report["why"]
    assert report["columns"][0] == "Id 3 is the output of layer 3 of 12."
    assert report["final_state"]["kind"] == "before-norm"


@pytest.mark.engine
@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (eagle3, '"eagle_aux_hidden_state_layer_ids": [3, 5, 8]'),
        sweep(dflash, '"target_layer_ids": [2, 4, 7]'),
        sweep(dspark, '"aux_hidden_state_layer_ids": [3, 5, 8]'),
    ],
)
def test_ids_shifted_by_one_are_unsafe_and_both_corrections_are_given(check_drafter, config, keys):
    status, report = check_drafter(config([2, 4, 7]), [*IDS, DEPTH])
    found = report["drafter"]
    assert (status, report["answer"], found["matches"]) == (1, "unsafe", False)
    assert "fed layer ids [2, 4, 7], and the server saves [3, 5, 8, 12]" in found["reason"]
    assert keys in found["corrected_config"]
    assert "[2, 4, 7, 12]" in found["corrected_serve"]


@pytest.mark.engine
@pytest.mark.sweep
@pytest.mark.parametrize("config", [eagle3, dflash, dspark])
def test_reordered_ids_are_unsafe(check_drafter, config):
    status, report = check_drafter(config([5, 3, 8]), IDS)
    assert (status, report["drafter"]["fed_ids"]) == (1, IDS)
    assert "ascending order" in report["drafter"]["reason"]


@pytest.mark.engine
@pytest.mark.sweep
@pytest.mark.parametrize(("extracted", "status"), [([2, 6, 9], 0), (IDS, 1), ([2, 6, 7, 9], 1)])
def test_config_without_ids_gets_vllms_default_for_the_real_depth(check_drafter, extracted, status):
    got, report = check_drafter(eagle3(None), extracted)
    assert (got, report["drafter"]["fed_ids"]) == (status, [2, 6, 9])


@pytest.mark.engine
def test_drafter_option_needs_a_command_that_extracts(warm_cli, write, qwen):
    drafter = write("drafter.json", json.dumps(eagle3(IDS)))
    assert_refused(warm_cli("check", "--drafter", drafter, "--", qwen), "needs the command that")


@pytest.mark.parametrize(
    "flags",
    [
        ["--speculative_config", "{}"],
        ["--speculative-config={}"],
        ["-sc.method", "x", "--speculative-config.num_speculative_tokens=1"],
    ],
)
def test_corrected_command_replaces_every_spelling_of_the_speculative_config(flags):
    corrected = CommandLine(["model", *flags, "-tp", "2"], {"A": "1"}).with_layer_ids([1, 2])
    *kept, config = shlex.split(corrected.as_text([]))
    assert kept == ["A=1", "vllm", "serve", "model", "-tp", "2", "--speculative-config"]
    assert "[1, 2]" in config


def test_training_config_of_dspark_is_converted_as_for_serving_and_says_so(write):
    config = dflash(IDS)
    config["dflash_config"] |= {"projector_type": "dspark", "markov_rank": 32}
    exported, (note,) = read_as_exported(write("config.json", json.dumps(config)))
    assert (exported["architectures"], exported["markov_rank"]) == (["Qwen3DSparkModel"], 32)
    assert "markov_rank" in note
    assert read_as_exported(write("other.json", json.dumps(dflash(IDS))))[1] == []


@pytest.mark.parametrize("layout", WITH_DFLASH)
def test_audit_reports_files_that_do_not_fit_the_drafter(layout, write, tmp_path, monkeypatch):
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path / "cache"))
    torch.manual_seed(0)
    drafter = write("drafter.json", json.dumps(eagle3(IDS) | {"hidden_size": 64}))
    samples = {
        "fits": (4, 64, 151_935),
        "reads 3": (6, 64, 1),
        "target model has 64": (4, 72, 1),
        "the token id 151936": (4, 64, 151_936),
    }
    for name, (columns, width, token) in samples.items():
        (folder := tmp_path / "files" / name).mkdir(parents=True)
        tokens = torch.tensor([*range(2, 21), token])
        WITH_DFLASH[layout](folder, 0, torch.randn(20, columns, width).bfloat16(), tokens)
    finished, report = audit(tmp_path / "files", "--drafter", drafter, "--quick")
    unfit = [each for each in report["findings"] if each["kind"] == "wrong-for-drafter"]
    details = {Path(each["path"]).parent.name: each["detail"] for each in unfit}
    assert (finished.returncode, details.keys()) == (1, samples.keys() - {"fits"})
    assert all(name in detail for name, detail in details.items())


def test_audit_refuses_a_config_that_reads_no_layers(write, tmp_path):
    config = write("config.json", json.dumps(BODY | {"architectures": ["Qwen3ForCausalLM"]}))
    assert_refused(cli("audit", tmp_path, "--drafter", config), "lists no layers")
