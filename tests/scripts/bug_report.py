"""An ordinary GPU script, like those attached to bug reports. It does not import ehs-repro."""

import fcntl
import os
import sys
import tempfile

os.environ["CUDA_VISIBLE_DEVICES"] = "0"

import torch
from safetensors.torch import load_file
from transformers import LlamaConfig
from transformers import LlamaForCausalLM as Reference
from vllm import LLM, ModelRegistry, SamplingParams
from vllm.model_executor.models.llama import LlamaForCausalLM


class MyLlama(LlamaForCausalLM):
    def compute_logits(self, hidden_states):
        return super().compute_logits(hidden_states) + torch.zeros(1, device="cuda")


def main():
    assert torch.cuda.is_available()
    folder = tempfile.mkdtemp()
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1}
    reference = Reference(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    reference.to("cuda", torch.bfloat16).save_pretrained(folder)
    ModelRegistry.register_model("MyLlama", MyLlama)
    llm = LLM(
        folder,
        hf_overrides={"architectures": ["MyLlama"]},
        skip_tokenizer_init=True,
        max_model_len=64,
        gpu_memory_utilization=0.3,
        enable_chunked_prefill=False,
        speculative_config={
            "method": "extract_hidden_states",
            "num_speculative_tokens": 1,
            "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": [1]}},
        },
        kv_transfer_config={
            "kv_connector": "ExampleHiddenStatesConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"shared_storage_path": folder},
        },
    )
    prompt = list(range(3, 23))
    sampling = SamplingParams(max_tokens=1, temperature=0.8, top_k=5, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": prompt}, sampling)
    path = output.kv_transfer_params["hidden_states_path"]
    with open(path + ".lock") as lock:  # noqa: PTH123
        fcntl.flock(lock, fcntl.LOCK_SH)
    saved = load_file(path)["hidden_states"][:, 0].cuda()
    expected = reference(torch.tensor([prompt], device="cuda"), output_hidden_states=True)
    error = (saved - expected.hidden_states[1][0]).norm() / saved.norm()
    print(f"relative error {error:.4f}")
    sys.exit(7 if error < 0.02 else 1)


if __name__ == "__main__":
    main()
