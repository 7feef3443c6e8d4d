"""What a user's own model brings: no class in Transformers, quantized weights, windows, a card."""

import json

import pytest
import transformers

from .helpers import assert_refused

SHORT = "engine.enforce_eager = true\nrequests = [{ prompt_len = 7 }]\n"
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
FORMATS = {
    "fp8": FP8,
    "block-fp8": FP8 | {"weight_block_size": [128, 128]},
    "w4a16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
        "ignore": ["lm_head"],
    },
    "mxfp4": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
}
SCALES_OUT_OF_PLACE = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from ehs_repro.worker.planting import around

@around(DefaultModelLoader, "get_all_weights")
def spoil(usual, *args, **kwargs):
    for name, weight in usual(*args, **kwargs):
        if "scale" in name and "layers.1." in name and "down_proj" in name:
            weight = weight * 4 if weight.is_floating_point() else weight + 2
        yield name, weight
"""
NO_WINDOW = """
from vllm.model_executor.layers.attention import Attention
from ehs_repro.worker.planting import around

@around(Attention, "__init__")
def forget(usual, layer, *args, **kwargs):
    usual(layer, *args, **kwargs)
    layer.impl.sliding_window = (-1, -1)
"""


def quantized(write, name, more=""):
    family = "GptOss" if name == "mxfp4" else "Qwen3"
    config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"])
    write(
        "model/config.json", json.dumps(config.to_dict() | {"quantization_config": FORMATS[name]})
    )
    return write("case.toml", f'model = "model"\nneeds = ["quantized-layers"]\n{more}\n{SHORT}')


@pytest.mark.parametrize("card", ["l40s", "h100"])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights_pass_and_a_fault_in_their_loading_is_caught(newest, write, name, card):
    case = quantized(write, name, f'card = "{card}"')
    right = newest.run(case)
    assert (right.verdict, right.quantization, right.card) == ("pass", name, card), right.reason
    assert newest.run(case, write("fault.py", SCALES_OUT_OF_PLACE)).verdict == "fail"


def test_a_fault_that_needs_a_prompt_past_the_window_is_caught(newest, warm_cli, write):
    fault = write("fault.py", NO_WINDOW)
    short = write("case.toml", f'model = "Olmo3ForCausalLM"\n{SHORT}')
    assert newest.run(short, fault).verdict == "pass"
    finished = warm_cli("models", "Olmo3ForCausalLM", "--patch", fault, "--json", "-")
    (result,) = json.loads(finished.stdout)["results"]
    assert (finished.returncode, "past-windows" in result["edges"]) == (1, True)


def test_vllm_alone_is_a_reference_that_no_patch_reaches(newest, write):
    case = write("case.toml", f'model = "Qwen3ForCausalLM"\nreference = "vllm"\n{SHORT}')
    right = newest.run(case)
    assert (right.verdict, right.reference) == ("pass", "vllm"), right.reason
    assert newest.run(case, "shift-rows").findings[0].kind == "shifted"


def test_a_missing_all_reduce_is_several_times_the_tolerance(newest):
    result = newest.run("glm5-ranks")
    assert result.relative_diff > 4 * result.tolerance


def test_an_h100_gets_its_own_attention(newest, write):
    def backend(card):
        text = f'model = "DeepseekV3ForCausalLM"\ncard = "{card}"\n{SHORT}'
        result = newest.run(write("case.toml", text))
        return result.verdict, result.card, result.attention_backend

    assert backend("l40s") == ("pass", "l40s", "TRITON_MLA")
    assert backend("h100") == ("pass", "h100", "FLASH_ATTN_MLA")


def test_too_few_cards_are_a_skip_that_says_so(newest, write):
    one_card = """
import torch
from ehs_repro.cases import Case
from ehs_repro.worker.compat import hardware

torch.cuda.device_count = lambda: 1
hardware.require_for(Case(engine={"tensor_parallel_size": 2}, requests=[{"prompt_len": 1}]))
"""
    result = newest.judged("eager", newest.run("eager", write("one_card.py", one_card)))
    assert (result.verdict, "needs 2 GPUs, but this machine has 1" in result.reason) == (
        "skip",
        True,
    )


def test_a_card_is_a_part_of_the_virtual_gpu(warm_cli):
    assert_refused(warm_cli("run-all", "--device", "cuda", "--card", "h100"), "--card")


def test_an_h100_attends_to_an_fp8_cache(newest, write):
    text = f'model = "Qwen3ForCausalLM"\ncard = "h100"\nengine.kv_cache_dtype = "fp8"\n{SHORT}'
    result = newest.run(write("case.toml", text))
    assert (result.verdict, result.attention_backend) == ("pass", "FLASH_ATTN"), result.reason
