"""A patch that removes one input from vLLM's block hash, or adds one that does not belong there.

Tests select the fault by prepending `INPUT = "name"` to a copy of this file.
"""

from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from ehs_repro.worker.planting import around, rewrite

HASH = (kv_cache_utils, "hash_block_tokens")
KEYS = (kv_cache_utils, "generate_block_hash_extra_keys")
ADAPTER = (kv_cache_utils, "_gen_lora_extra_hash_keys")
EDITS = {
    "tokens": (*HASH, {"tuple(curr_block_token_ids)": "()"}),
    "parent": (*HASH, {"if not parent_block_hash:": "if True:"}),
    "salt": (*KEYS, {" + cache_salt_keys": ""}),
    "embeddings": (*KEYS, {" + prompt_embeds_keys": ""}),
    "image": (*KEYS, {" + mm_extra_keys": ""}),
    "adapter": (*KEYS, {"lora_extra_keys + ": ""}),
    "adapter-name": (*ADAPTER, {"lora_request.lora_name, ": ""}),
    "adapter-path": (*ADAPTER, {", lora_request.lora_path": ""}),
    "next-token": (
        kv_cache_utils,
        "get_request_block_hasher",
        {"(extra_keys, request.all_token_ids[end_token_idx])": "extra_keys"},
    ),
    "request-id": (*KEYS, {" + cache_salt_keys": " + cache_salt_keys + [request.request_id]"}),
}

if (name := globals()["INPUT"]) == "skip-flag":
    around(Request, "get_prefix_cache_hit_limit")(lambda limit, request: None)
else:
    rewrite(*EDITS[name])
