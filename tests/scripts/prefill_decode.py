"""Sends a prompt's KV cache from one engine to another, through the connector named in argv.

The decoding engine gets a prompt that starts with other tokens. It therefore continues the original
prompt only if it received that prompt's cache, and did not compute its own.

Run this only in a private network namespace, because the connectors listen on every interface.
"""

import json
import os
import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from vllm import LLM, SamplingParams

ORIGINAL = list(range(3, 73))
OTHER = list(range(100, 148)) + ORIGINAL[48:]


def build(folder, connector, role, port):
    os.environ["VLLM_NIXL_SIDE_CHANNEL_HOST"] = "127.0.0.1"
    os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(port)
    config = {"kv_connector": connector, "kv_role": role, "engine_id": role}
    if connector.startswith("Nixl"):
        config["kv_buffer_device"] = "cpu"  # UCX needs the CUDA driver to send device memory.
    else:
        config["kv_connector_extra_config"] = {"mooncake_protocol": "tcp"}
    return LLM(
        folder,
        skip_tokenizer_init=True,
        max_model_len=96,
        max_num_seqs=4,
        block_size=16,
        num_gpu_blocks_override=32,
        gpu_memory_utilization=0.1,
        enforce_eager=True,
        kv_transfer_config=config,
    )


def ask(engine, prompt, count, transfer):
    extra = {"kv_transfer_params": transfer}
    sampling = SamplingParams(
        max_tokens=count, temperature=0, ignore_eos=True, detokenize=False, extra_args=extra
    )
    return engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0]


def main(folder, connector):
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=1, initializer_range=0.2, **sizes)
    LlamaForCausalLM(config).half().save_pretrained(folder)
    prefill = build(folder, connector, "kv_producer", 5601)
    decode = build(folder, connector, "kv_consumer", 5602)
    sent = ask(prefill, ORIGINAL, 1, {"do_remote_decode": True, "transfer_id": "t"})
    # MooncakeConnector's reply has no parameters. A proxy is expected to supply these.
    transfer = sent.kv_transfer_params or {
        "do_remote_prefill": True,
        "remote_engine_id": "kv_producer",
        "remote_bootstrap_addr": "http://127.0.0.1:8998",
    }
    replies = {
        "received": ask(decode, OTHER, 6, transfer | {"transfer_id": "t"}),
        "original": ask(prefill, ORIGINAL, 6, None),
        "other": ask(prefill, OTHER, 6, None),
    }
    print("TOKENS", json.dumps({key: [*r.outputs[0].token_ids] for key, r in replies.items()}))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder, sys.argv[1])
