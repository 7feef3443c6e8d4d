"""Features of users' models: quantized weights, sliding windows, vLLM as reference, GPU models."""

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
WRONG_SCALES = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from ehs_repro.worker.planting import around

@around(DefaultModelLoader, "get_all_weights")
def corrupt_scales(original, *args, **kwargs):
    for name, weight in original(*args, **kwargs):
        if "scale" in name and "layers.1." in name and "down_proj" in name:
            weight = weight * 4 if weight.is_floating_point() else weight + 2
        yield name, weight
"""
NO_WINDOW = """
from vllm.model_executor.layers.attention import Attention
from ehs_repro.worker.planting import around

@around(Attention, "__init__")
def drop_window(original, layer, *args, **kwargs):
    original(layer, *args, **kwargs)
    layer.impl.sliding_window = (-1, -1)
"""


def quantized(write, name, more=""):
    family = "GptOss" if name == "mxfp4" else "Qwen3"
    config = getattr(transformers, f"{family}Config")(architectures=[f"{family}ForCausalLM"])
    write(
        "model/config.json", json.dumps(config.to_dict() | {"quantization_config": FORMATS[name]})
    )
    return write("case.toml", f'model = "model"\nneeds = ["quantized-layers"]\n{more}\n{SHORT}')


@pytest.mark.parametrize("gpu_model", ["l40s", "h100"])
@pytest.mark.parametrize("name", FORMATS)
def test_quantized_weights_pass_and_a_fault_in_their_loading_is_caught(
    newest, write, name, gpu_model
):
    case = quantized(write, name, f'card = "{gpu_model}"')
    result = newest.run(case)
    assert (result.verdict, result.quantization, result.card) == ("pass", name, gpu_model), (
        result.reason
    )
    assert newest.run(case, write("fault.py", WRONG_SCALES)).verdict == "fail"


def test_sliding_window_fault_is_caught_only_with_a_prompt_longer_than_the_window(
    newest, warm_cli, write
):
    fault = write("fault.py", NO_WINDOW)
    short = write("case.toml", f'model = "Olmo3ForCausalLM"\n{SHORT}')
    assert newest.run(short, fault).verdict == "pass"
    finished = warm_cli("models", "Olmo3ForCausalLM", "--patch", fault, "--json", "-")
    (result,) = json.loads(finished.stdout)["results"]
    assert (finished.returncode, "past-windows" in result["edges"]) == (1, True)


def test_vllm_as_reference_is_unaffected_by_patches(newest, write):
    case = write("case.toml", f'model = "Qwen3ForCausalLM"\nreference = "vllm"\n{SHORT}')
    result = newest.run(case)
    assert (result.verdict, result.reference) == ("pass", "vllm"), result.reason
    assert newest.run(case, "shift-rows").findings[0].kind == "shifted"


def test_missing_all_reduce_exceeds_the_tolerance_severalfold(newest):
    result = newest.run("glm5-ranks")
    assert result.relative_diff > 4 * result.tolerance


def test_attention_backend_depends_on_the_gpu_model(newest, write):
    def backend(gpu_model):
        text = f'model = "DeepseekV3ForCausalLM"\ncard = "{gpu_model}"\n{SHORT}'
        result = newest.run(write("case.toml", text))
        return result.verdict, result.card, result.attention_backend

    assert backend("l40s") == ("pass", "l40s", "TRITON_MLA")
    assert backend("h100") == ("pass", "h100", "FLASH_ATTN_MLA")


def test_too_few_gpus_give_a_skip_with_the_reason(newest, write):
    one_gpu = """
import torch
from ehs_repro.cases import Case
from ehs_repro.worker.compat import hardware

torch.cuda.device_count = lambda: 1
hardware.require_for(Case(engine={"tensor_parallel_size": 2}, requests=[{"prompt_len": 1}]))
"""
    result = newest.judged("eager", newest.run("eager", write("one_card.py", one_gpu)))
    assert (result.verdict, "needs 2 GPUs, but this machine has 1" in result.reason) == (
        "skip",
        True,
    )


def test_card_option_is_refused_with_real_cuda(warm_cli):
    assert_refused(warm_cli("run-all", "--device", "cuda", "--card", "h100"), "--card")


def test_h100_uses_flash_attention_with_an_fp8_cache(newest, write):
    text = f'model = "Qwen3ForCausalLM"\ncard = "h100"\nengine.kv_cache_dtype = "fp8"\n{SHORT}'
    result = newest.run(write("case.toml", text))
    assert (result.verdict, result.attention_backend) == ("pass", "FLASH_ATTN"), result.reason
