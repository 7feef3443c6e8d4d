"""A patch that injects a fault which shows only under one condition, such as a padded batch.

Tests select the fault by prepending `CONDITION = "name"` to a copy of this file.
"""

from pkgutil import resolve_name

import torch
from vllm.model_executor.models import utils
from vllm.v1.core.sched.scheduler import Scheduler

from ehs_repro.worker.planting import alter_rows, around, connector, extraction_module, rewrite

SCHEDULED = "request = self.requests[req_id]"
DECODES = "request.num_output_tokens > 0"
ENDS_A_BLOCK = "request.num_computed_tokens % 16 == 0"
EDITS = {
    "cache-groups": (
        connector(),
        "request_finished_all_groups",
        {"block_ids[self._cache_kv_group_id]": "block_ids[self._cache_kv_group_id - 1] * 99"},
    ),
    "recurrent-prefix": (
        "vllm.v1.worker.gpu.model_states.mamba_hybrid:MambaHybridModelState",
        "add_request",
        {"(new_req_data.num_computed_tokens - 1) // mamba_block_size": "-1"},
    ),
    "decode": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert not {DECODES}"},
    ),
    "chunk-inside-a-block": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert {ENDS_A_BLOCK} or {DECODES}"},
    ),
    "later-chunk": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert request.num_computed_tokens == 0 or {DECODES}"},
    ),
    "never-scheduled": (
        connector(),
        "request_finished",
        {"_request_filenames.pop(req_id, None)": "_request_filenames.pop(req_id)"},
    ),
    "chat": (
        connector(),
        "request_finished",
        {"req_id = request.request_id": "req_id = request.request_id; assert 'chat' not in req_id"},
    ),
    "output-copy": (
        "vllm.v1.worker.gpu.async_utils:AsyncOutput",
        "__init__",
        {"copy_stream.wait_stream(main_stream)": "pass"},
    ),
    "one-adapter": (
        "vllm.lora.punica_wrapper.punica_gpu:PunicaWrapperGPU",
        "update_metadata",
        {
            "self.is_prefill = mapping.is_prefill": "self.is_prefill = mapping.is_prefill; "
            "mapping.index_mapping = [min(each, 1) for each in mapping.index_mapping]"
        },
    ),
    "step-inside-a-block": (
        Scheduler,
        "_update_after_schedule",
        {SCHEDULED: f"{SCHEDULED}; assert {ENDS_A_BLOCK} or request.num_computed_tokens == 0"},
    ),
}

if (condition := globals()["CONDITION"]) == "fp8-cache":

    @around(Scheduler, "__init__")
    def round_as_the_cache_does(build, scheduler, *arguments, **named):
        build(scheduler, *arguments, **named)
        if scheduler.cache_config.cache_dtype.startswith("fp8"):
            alter_rows(lambda rows: rows.copy_(rows.to(torch.float8_e5m2)))

elif condition == "padding":

    @around(extraction_module(), "basic_cache")
    def shift_a_padded_batch(write, rows, cache, slots):
        write(torch.where((slots < 0).any(), rows.roll(1, 0), rows), cache, slots)

elif condition == "int8-scales":

    @around(resolve_name("vllm.v1.attention.backends.triton_attn"), "unified_attention")
    def use_other_slots_scales(attend, *arguments, v_scale_cache=None, **named):
        scales = None if v_scale_cache is None else v_scale_cache.flip(1)
        return attend(*arguments, v_scale_cache=scales, **named)

elif condition == "penalties":

    @around(resolve_name("vllm.v1.worker.gpu.sample.penalties"), "apply_penalties")
    def ignore_the_drafts(apply, logits, requests, tokens, positions, *arguments):
        return apply(logits, requests, tokens, torch.zeros_like(positions), *arguments)

elif condition == "image":

    @around(utils, "_merge_multimodal_embeddings")
    def leave_the_placeholders(merge, inputs_embeds, *arguments, **named):
        return inputs_embeds

else:
    owner, name, edits = EDITS[condition]
    rewrite(resolve_name(owner) if isinstance(owner, str) else owner, name, edits)
