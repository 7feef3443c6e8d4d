"""Features of users' models: quantized weights, sliding windows, vLLM as reference, GPU models."""

import itertools
import json

import pytest
import transformers

from ehs_repro.cases import Case
from ehs_repro.virtual_gpu import GPU_MODEL_VARIABLE
from ehs_repro.worker.references.assembling import build_in_process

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
FP4 = {"type": "float", "num_bits": 4, "group_size": 16, "strategy": "tensor_group"}
FP4_GROUPS = {"group_0": {"targets": ["Linear"], "weights": FP4, "input_activations": FP4}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head", "*.mlp.gate"]}
# NVIDIA's checkpoints of Gemma 4 and Kimi K2.5 quantize the MLPs, the experts and the KV cache.
ONLY_MLPS = MODELOPT | {
    "ignore": ["*lm_head", "*.self_attn*"],
    "kv_cache_scheme": {"type": "float", "num_bits": 8, "dynamic": False},
}
KIMI_TEXT = {"model_type": "deepseek_v3", "topk_method": "noaux_tc", "scoring_func": "sigmoid"}
NVFP4_MODELS = {
    "gemma": (
        "Gemma4ForConditionalGeneration",
        "gemma4",
        ONLY_MLPS,
        {"vision_config": {}, "text_config": {"hidden_size_per_layer_input": 0}},
    ),
    "kimi": (
        "KimiK25ForConditionalGeneration",
        "kimi_k25",
        ONLY_MLPS,
        {"tie_word_embeddings": False, "text_config": KIMI_TEXT | {"first_k_dense_replace": 1}},
    ),
    "all-layers": ("Qwen3MoeForCausalLM", "qwen3_moe", MODELOPT, {}),
    "weight-only": ("Qwen3ForCausalLM", "qwen3", MODELOPT | {"quant_algo": "W4A16_NVFP4"}, {}),
    "compressed-tensors": (
        "Qwen3ForCausalLM",
        "qwen3",
        FORMATS["w4a16"] | {"format": "nvfp4-pack-quantized", "config_groups": FP4_GROUPS},
        {},
    ),
}
QUICK_NVFP4_RUNS = [("gemma", "b200"), ("kimi", "b200"), ("kimi", "h100")]
SHIFTED_BLOCK_SCALES = """
import torch
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from ehs_repro.worker.planting import around

@around(DefaultModelLoader, "get_all_weights")
def shift_scales(original, *args, **kwargs):
    for name, weight in original(*args, **kwargs):
        if "layers.1." in name and name.endswith(".weight_scale"):
            weight = weight.view(torch.uint8).roll(1, 0).view(weight.dtype)
        yield name, weight
"""
SHARED_GLOBAL_SCALE = """
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from ehs_repro.worker.planting import around

@around(DefaultModelLoader, "get_all_weights")
def reuse_first_scale(original, *args, **kwargs):
    first = {}
    for name, weight in original(*args, **kwargs):
        if ".experts." in name and name.endswith("down_proj.weight_scale_2"):
            weight = first.setdefault(name.partition(".experts.")[0], weight)
        yield name, weight
"""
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


def in_nvfp4(write, name, gpu_model):
    architecture, model_type, quantization, fields = NVFP4_MODELS[name]
    config = {"architectures": [architecture], "model_type": model_type} | fields
    write("model/config.json", json.dumps(config | {"quantization_config": quantization}))
    text = f'model = "model"\nneeds = ["quantized-layers"]\ncard = "{gpu_model}"\n{SHORT}'
    return write("case.toml", text)


@pytest.mark.parametrize(
    ("name", "gpu_model"),
    [
        pytest.param(*each, marks=() if each in QUICK_NVFP4_RUNS else pytest.mark.sweep)
        for each in itertools.product(NVFP4_MODELS, ["l40s", "h100", "b200"])
    ],
)
def test_nvfp4_passes_and_misplaced_block_scales_are_caught(newest, write, name, gpu_model):
    case = in_nvfp4(write, name, gpu_model)
    result = newest.run(case)
    assert (result.verdict, result.quantization) == ("pass", "nvfp4"), result.reason
    assert result.relative_diff < 0.7 * result.tolerance
    assert any("Humming" in each for each in result.not_exercised) == (gpu_model == "h100")
    faulty = newest.run(case, write("fault.py", SHIFTED_BLOCK_SCALES))
    assert (faulty.verdict, faulty.relative_diff > 1.5 * faulty.tolerance) == ("fail", True)


@pytest.mark.parametrize("gpu_model", [pytest.param("h100", marks=pytest.mark.sweep), "b200"])
def test_another_experts_global_scale_is_caught(newest, write, gpu_model):
    case = in_nvfp4(write, "kimi", gpu_model)
    result = newest.run(case, write("fault.py", SHARED_GLOBAL_SCALE))
    assert (result.verdict, result.relative_diff > 1.5 * result.tolerance) == ("fail", True)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gemma", "kimi", "all-layers"])
def test_capture_bugs_exceed_the_tolerance_for_fp4_activations(name, write, tmp_path, monkeypatch):
    monkeypatch.setenv(GPU_MODEL_VARIABLE, "b200")
    in_nvfp4(write, name, "b200")
    case = Case(model=str(tmp_path / "model/config.json"), requests=[{"prompt_len": 7}])
    model = build_in_process(case)
    model.tolerance *= 2
    model.require_distinct_states()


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
