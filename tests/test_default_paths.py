"""The code paths that vLLM takes by default on an H100 and a B200."""

import json

import pytest
import transformers

from ehs_repro.catalog import shipped

from .helpers import cli

QWEN3_5_ON_TWO_RANKS = """
model = "Qwen3_5ForCausalLM"
card = "h100"
engine = { enforce_eager = true, tensor_parallel_size = 2 }
requests = [{ prompt_len = 5 }]
"""
# Without FlashInfer, the model all-reduces before it captures, and never calls this name.
CAPTURE_WITHOUT_ALL_REDUCE = """
from vllm.models.qwen3_5.nvidia import model

model.tensor_model_parallel_all_reduce = lambda partial_sum: partial_sum
"""


def test_a_fault_in_a_branch_that_needs_flashinfer_is_caught(newest, write):
    case = write("qwen.toml", QWEN3_5_ON_TWO_RANKS)
    healthy = newest.run(case)
    assert healthy.passed, healthy.reason
    assert "flashinfer.comm.allreduce_fusion" in healthy.backends
    faulty = newest.run(case, write("fault.py", CAPTURE_WITHOUT_ALL_REDUCE))
    assert {finding.kind for finding in faulty.findings} == {"wrong-values"}


def test_a_compiled_run_on_an_l40s_says_that_the_passes_did_not_run(newest):
    assert "AOTAutograd and the fusion passes" in newest.run("graph-current").not_exercised
    assert newest.run("eager").not_exercised == []


@pytest.mark.sweep
@pytest.mark.engine
def test_models_on_an_h100_finds_that_the_fused_all_reduce_overwrites_id_0(warm_cli):
    finished = warm_cli("models", "Phi3ForCausalLM", "--card", "h100", "--json", "-")
    (result,) = json.loads(finished.stdout)["results"]
    assert [*result["ids"].values()] == ["wrong", "right", "right", "right", "right"]
    assert {each["bug"] for each in result["findings"]} == {"backend-embedding-overwritten"}
    assert "AllReduceFusionPass" in result["compiler_passes"]
    assert "AOTAutograd and the fusion passes" not in result["not_exercised"]
    assert result["block_size"] == 64


@pytest.mark.sweep
@pytest.mark.engine
def test_check_runs_the_model_in_the_users_dtype(warm_cli, tmp_path):
    fields = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
    config = transformers.DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"], **fields)
    config.save_pretrained(tmp_path / "model")
    options = ("--scaled-only", "--time", 0, "--out", tmp_path, "--json", "-")
    serve = (tmp_path / "model", "--dtype", "half", "--enforce-eager")
    report = json.loads(warm_cli("check", *options, "--", *serve).stdout)
    assert (report["answer"], report["card"]) == ("unsafe", "h100")
    fixes = {finding["bug"]: finding["fix"] for finding in report["findings"]}
    assert fixes["float16-states-scaled"] == "unscale-capture"


@pytest.mark.engine
@pytest.mark.parametrize("cases", [shipped.CORE, pytest.param((), marks=pytest.mark.sweep)])
def test_cases_pass_on_a_b200(cases):
    finished = cli("run-all", *cases, "--card", "b200", "--json", "-")
    assert finished.returncode == 0, finished.stderr
    assert {result["card"] for result in json.loads(finished.stdout)["results"]} == {"b200"}
