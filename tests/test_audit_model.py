"""`ehs-repro audit` on files that real vLLM saved, and `audit --model` on real models."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoTokenizer

from ehs_repro.cases import Case
from ehs_repro.catalog import shipped
from ehs_repro.worker.references.factory import model_for

from .corpora import LAYOUTS
from .helpers import assert_refused, audit, cli

pytestmark = pytest.mark.full

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def with_llama(write):
    """A function that copies a shipped case to use Llama, which Transformers can recompute."""
    return lambda name: write(
        f"{name}.toml",
        'model = "llama"\nlayers = [1, 2, 4]\n' + (shipped.CASES / f"{name}.toml").read_text(),
    )


def audit_saved(result, *options):
    """Audit a case's saved files, and return its findings as (request, kind, rows) and the report.

    The class `Path` among the options is a placeholder for the folder of the case's model.
    """
    requests = {request.hidden_states_path: request.request_index for request in result.requests}
    folder = Path(next(iter(requests))).parent
    options = [folder.parent / "model" if word is Path else word for word in options]
    finished, report = audit(folder, *options)
    assert finished.returncode == bool(report["findings"])
    return [(requests[f["path"]], f["kind"], f["rows"]) for f in report["findings"]], report


def test_file_from_the_padding_bug_is_flagged(old):
    findings, _ = audit_saved(old.run("graph-current"))
    # Ignore "constant" findings, because each layer of this test model holds a single value.
    assert [each for each in findings if each[1] != "constant"] == [(0, "zero-rows", [63])]


def test_file_from_the_prefix_hit_bug_is_flagged(old, with_llama):
    findings, _ = audit_saved(old.run(with_llama("prefix-hit")))
    assert findings == [(1, "row-count", list(range(8, 40)))]


def test_file_from_the_late_arrival_bug_is_flagged_with_the_model(old, with_llama):
    result = old.run(with_llama("late-arrival"))
    assert audit_saved(result, "--model", Path)[0] == [(1, "wrong-rows", list(range(20)))]


def test_final_state_saved_one_layer_early_is_flagged(newest):
    findings, report = audit_saved(newest.run("layer-ids", "final-state-early"), "--model", Path)
    assert findings == [(0, "wrong-layer", [])]
    assert "one layer early" in report["findings"][0]["detail"]
    assert [column["layer"] for column in report["columns"]] == [0, 2, 3]


def test_a_clean_corpus_from_the_newest_release_gives_no_finding(newest, with_llama):
    result = newest.run(with_llama("prefix-hit"))
    findings, report = audit_saved(result, "--model", Path, "--layers", "1,2,4")
    assert (findings, report["recomputed"]) == ([], 2)


@pytest.mark.sweep
def test_wrong_rows_and_layers_are_found_with_a_pretrained_bfloat16_model(tmp_path):
    model = AutoModel.from_pretrained(PRETRAINED, dtype=torch.bfloat16).requires_grad_(False)
    text = "A drafter learns from the hidden states of the model that it will later serve beside."
    tokens = AutoTokenizer.from_pretrained(PRETRAINED)(text * 32, return_tensors="pt").input_ids
    assert tokens.shape[1] > 512  # The prompt is longer than one recomputed chunk.
    before_norm = []
    model.norm.register_forward_pre_hook(lambda _, args: before_norm.extend(args))
    *inner, after_norm = model(tokens, output_hidden_states=True).hidden_states
    healthy = torch.stack([inner[2], inner[15], *before_norm], dim=2)[0]
    files = {
        "sound": healthy,
        "swapped": healthy[[*range(5), 6, 5, *range(7, len(healthy))]],
        "next-layer": torch.stack([inner[2], inner[16], *before_norm], dim=2)[0],
        "normed": torch.stack([inner[2], inner[15], after_norm], dim=2)[0],
    }
    for name, states in files.items():
        rows = None if name == "sound" else 20
        tensors = {"hidden_states": states[:rows], "token_ids": tokens[0, :rows]}
        save_file(tensors, tmp_path / f"{name}.safetensors")

    _, report = audit(tmp_path, "--model", PRETRAINED, "--layers", "2,15,30")

    assert {Path(f["path"]).stem: (f["rows"], f["detail"]) for f in report["findings"]} == {
        "swapped": ([5, 6], ""),
        "next-layer": ([], "column 1 holds layer 16, not layer 15"),
        "normed": (
            [],
            "column 2 holds layer 30, after the final norm, not layer 30, before the final norm",
        ),
    }
    assert report["columns"][-1] == {"layer": 30, "after_norm": False}


def test_a_model_that_cannot_be_loaded_is_refused(tmp_path):
    tensors = {"hidden_states": torch.ones(1, 1, 4), "token_ids": torch.ones(1).long()}
    save_file(tensors, tmp_path / "a.safetensors")
    assert_refused(cli("audit", tmp_path, "--model", tmp_path), "cannot be used")


def save_tiny_model(name, folder):
    """Save a small model, and return a function from tokens to its states at ids 1, 2 and N."""
    model = model_for(Case(model=name, requests=[{"prompt_len": 1}]))
    model._checkpoint.model.save_pretrained(folder)
    return lambda tokens: model.states(tokens, [1, 2, model.num_layers])


@pytest.mark.parametrize("name", ["Llama4ForCausalLM", "Lfm2ForCausalLM", "DeepseekV4ForCausalLM"])
@pytest.mark.sweep
def test_every_layout_is_recomputed_on_unusual_models(tmp_path, name):
    states, tokens = save_tiny_model(name, tmp_path / "model"), torch.arange(5, 25)
    for layout, write_file in LAYOUTS.items():
        (folder := tmp_path / "corpus" / layout).mkdir(parents=True)
        write_file(folder, 0, states(tokens.tolist()), tokens)
        write_file(folder, 1, states((tokens + 50).tolist())[[1, 0, *range(2, 20)]], tokens + 50)
    options = ("--model", tmp_path / "model", "--layers", "1,2", "--max-memory", 0.002)
    _, report = audit(tmp_path / "corpus", *options[: 6 if "Lfm2" in name else 4])
    found = [(Path(f["path"]).name.count("1"), f["kind"], f["rows"]) for f in report["findings"]]
    assert (found, report["unjudged"]) == ([(1, "wrong-rows", [0, 1])] * len(LAYOUTS), [])


def test_files_that_the_model_cannot_judge_are_never_listed_for_regeneration(tmp_path):
    states, corpus = (
        save_tiny_model("Qwen2_5_VLForConditionalGeneration", tmp_path / "model"),
        tmp_path / "corpus",
    )
    image = json.loads((tmp_path / "model/config.json").read_text())["image_token_id"]
    corpus.mkdir()
    LAYOUTS["plain"](corpus, 0, states([5, 6, 7, 8]), torch.tensor([5, 6, image, 8]))
    options = ("--model", tmp_path / "model", "--regenerate", "-")
    finished = cli("audit", corpus, *options)
    assert (
        finished.returncode,
        finished.stdout,
        "rows from 2 on belong to or follow an image" in finished.stderr,
    ) == (3, "", True)
    weights = load_file(path := tmp_path / "model/model.safetensors")
    save_file({name: each for name, each in weights.items() if "layers.1." not in name}, path)
    assert_refused(finished := cli("audit", corpus, *options), "weights did not load")
    assert finished.stdout == ""
