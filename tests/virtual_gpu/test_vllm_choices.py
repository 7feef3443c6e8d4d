"""On the virtual GPU, vLLM chooses the same platform, backends and defaults as on an L40S."""

import pytest
import torch
import vllm
from transformers import LlamaConfig, LlamaForCausalLM
from vllm.platforms import current_platform

from ehs_repro.virtual_gpu.errors import NoStandInError
from ehs_repro.virtual_gpu.kernels.registry import CPU_IMPLEMENTATIONS

PROMPT = list(range(3, 40))


def test_platform_is_vllms_cuda_platform():
    assert type(current_platform).__module__ == "vllm.platforms.cuda"
    assert (current_platform.is_cuda(), current_platform.device_type) == (True, "cuda")


@pytest.mark.parametrize(
    ("options", "backend"),
    [
        ({}, "FlashAttentionImpl"),
        ({"attention_backend": "TRITON_ATTN", "enforce_eager": True}, "TritonAttentionImpl"),
    ],
)
def test_attention_backend_defaults_and_logprobs(tmp_path, monkeypatch, options, backend):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=64, num_hidden_layers=2, num_key_value_heads=2, **sizes)
    reference = LlamaForCausalLM(config).bfloat16()
    reference.save_pretrained(tmp_path)
    small = {"max_model_len": 64, "max_num_seqs": 2, "max_logprobs": 64}
    llm = vllm.LLM(str(tmp_path), skip_tokenizer_init=True, **small, **options)
    chosen = llm.llm_engine.vllm_config
    layers = chosen.compilation_config.static_forward_context.values()
    assert {type(layer.impl).__name__ for layer in layers} == {backend}
    assert chosen.compilation_config.backend == "inductor"
    assert chosen.cache_config.enable_extensible_kv_cache
    sampling = vllm.SamplingParams(max_tokens=3, temperature=0, logprobs=64, detokenize=False)
    (answer,) = llm.generate({"prompt_token_ids": PROMPT}, sampling)[0].outputs
    expected = reference(torch.tensor([[*PROMPT, *answer.token_ids[:2]]])).logits[0, -1].float()
    got = torch.tensor([answer.logprobs[2][token].logprob for token in range(64)])
    torch.testing.assert_close(got, expected.log_softmax(0), atol=0.01, rtol=0)
    llm.llm_engine.engine_core.shutdown()


def placeholder(argument, device):
    kind = str(argument.type)
    simple = {"int": 1, "float": 1.0, "bool": False, "str": ""}
    if kind == "Tensor":
        return torch.zeros(1, device=device)
    return [] if kind.startswith("List") else simple.get(kind)


def test_every_operator_without_a_cpu_implementation_raises_an_error_that_names_it():
    names = torch._C._dispatch_get_all_op_names()
    compiled = [name for name in names if name.startswith(("_C:", "_C_", "_moe_C:", "_vllm_fa"))]
    unimplemented = [
        name for name in compiled if name not in CPU_IMPLEMENTATIONS and "support" not in name
    ]
    assert {"_C::awq_dequantize", "_C_custom_ar::dispose"} <= set(unimplemented)
    for name in unimplemented:
        space, _, rest = name.partition("::")
        base, _, overload = rest.partition(".")
        operator = getattr(getattr(getattr(torch.ops, space), base), overload or "default")
        device = "cuda" if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA") else "cpu"
        arguments = {a.name: placeholder(a, device) for a in operator._schema.arguments}
        with pytest.raises(NoStandInError, match=base):
            operator(**arguments)
