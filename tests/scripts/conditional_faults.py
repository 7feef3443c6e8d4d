"""A patch that injects a fault which shows only under one condition, such as a padded batch.

Tests select the fault by prepending `CONDITION = "name"` to a copy of this file.
"""

from pkgutil import resolve_name

import torch
from vllm.model_executor.models import utils
from vllm.v1.core.sched.scheduler import Scheduler

from ehs_repro.worker.compat.storage import connector_module
from ehs_repro.worker.planting import alter_rows, around, connector, extraction_module, rewrite

SCHEDULED = "request = self.requests[req_id]"
DECODES = "request.num_output_tokens > 0"
ENDS_A_BLOCK = "request.num_computed_tokens % 16 == 0"
GDN_BUILD = ("vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadataBuilder", "build")
MAMBA_BUILD = (
    "vllm.v1.attention.backends.mamba_attn:BaseMambaAttentionMetadataBuilder",
    "_compute_common_metadata",
)
IMAGE_KEYS = ("vllm.v1.core.kv_cache_utils", "_gen_mm_extra_hash_keys")
CHECK_STOP = ("vllm.v1.core.sched.utils", "check_stop")
ALLOCATE = ("vllm.v1.core.kv_cache_manager:KVCacheManager", "allocate_slots")
DUMMY_RUN = ("vllm.v1.worker.gpu.model_runner:GPUModelRunner", "_dummy_run")
EDITS = {
    "gdn-later-chunk": (*GDN_BUILD, {"context_lens_tensor > 0": "context_lens_tensor < 0"}),
    "gdn-drafts-beside-prompts": (*GDN_BUILD, {"stable=True)": "descending=True)"}),
    "gdn-missing-row": (
        *GDN_BUILD,
        {".spec_query_start_loc[: batch_size + 1]": ".spec_query_start_loc[:4]"},
    ),
    "reader-ignores-lock": (
        connector_module(),
        "load_hidden_states",
        {"fcntl.LOCK_SH": "fcntl.LOCK_UN"},
    ),
    "lock-file-kept": (
        connector_module(),
        "cleanup_hidden_states",
        {"os.remove(lock_path)": "pass"},
    ),
    "mamba-later-chunk": (*MAMBA_BUILD, {"num_reqs] > 0": "num_reqs] < 0"}),
    "second-image": (*IMAGE_KEYS, {"curr_mm_idx < len(mm_features)": "curr_mm_idx < 1"}),
    "preempted-progress": (Scheduler, "_preempt_request", {"request.num_computed_tokens = 0": ""}),
    "kept-event": (connector(), "get_finished", {"self._req_copy_events.pop(req_id, None)": ""}),
    "aborted-prefill": (
        Scheduler,
        "_free_request",
        {"self._inflight_prefills.discard(request)": ""},
    ),
    "priority-victim": (
        Scheduler,
        "schedule",
        {"num_scheduled_tokens.pop(": "num_scheduled_tokens.get("},
    ),
    "every-rank-reports": (connector(), "get_finished_count", {"return 1": "return None"}),
    "every-rank-writes": (connector(), "_submit_async_write", {"not self._is_tp_rank_zero": "0"}),
    "freed-block-in-table": (
        "vllm.v1.worker.gpu.block_table:BlockTables",
        "gather_block_tables",
        {"self.has_sliding_window_groups and": "False and"},
    ),
    "stage-output": (
        "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager",
        "run_fullgraph",
        {"v[: rows[k]]": "v[: rows[k]].flip(0)"},
    ),
    "short-last-chunk": (
        Scheduler,
        "_clip_prefill_chunk_end",
        {"0 < remaining < self.num_prefill_lookahead": "False"},
    ),
    "state-of-this-step": (
        "vllm.v1.core.single_type_kv_cache_manager:MambaManager",
        "has_unmaterialized_hit",
        {"bool(new_computed_blocks)": "False"},
    ),
    "first-block-as-parent": (
        "vllm.v1.core.kv_cache_utils",
        "get_request_block_hasher",
        {"block_hashes[-1]": "block_hashes[0]"},
    ),
    "padded-past-the-limit": (Scheduler, "schedule", {"+ padded_num_tokens\n": "+ 1\n"}),
    "one-token-hashed-ahead": (
        "vllm.v1.core.kv_cache_utils",
        "get_request_block_hasher",
        {"num_hash_lookahead_tokens == 1": "True"},
    ),
    "drafts-as-checkpoint-rows": (*GDN_BUILD, {"build(m, request_rows)": "build(m, [0])"}),
    "dummy-block-table": (
        "vllm.v1.worker.gpu.block_table:BlockTables",
        "get_dummy_block_tables",
        {"block_table[:num_rows].zero_()": "pass"},
    ),
    "padding-lengths": (
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        "prepare_inputs",
        {"[num_reqs + 1 :] = num_tokens": "[num_reqs + 1 :] = 0"},
    ),
    "window-freed-early": (
        "vllm.v1.core.single_type_kv_cache_manager:SlidingWindowManager",
        "get_num_skipped_tokens",
        {" - self.num_retained_tokens": ""},
    ),
    "uneven-dummy-lengths": (
        "vllm.v1.worker.gpu.input_batch:InputBatch",
        "make_dummy",
        {"num_reqs] = base_tokens + 1": "num_reqs] = base_tokens"},
    ),
    "stale-padding-mask": (
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner",
        "prepare_inputs",
        {"is_padding[:num_tokens].fill_(False)": "pass"},
    ),
    "folder-made-only-with-lock": (
        connector(),
        "_submit_async_write",
        {"os.makedirs(os.path.dirname(pending.filename), exist_ok=True)": ""},
    ),
    "uncounted-decodes": (*GDN_BUILD, {"num_prefills += num_decodes": "pass"}),
    "last-block-refused": (
        *ALLOCATE,
        {"full_sequence_shortfall = 0": "full_sequence_shortfall = request.num_tokens // 40"},
    ),
    "dummy-padding-lengths": (
        "vllm.v1.worker.gpu.input_batch:InputBatch",
        "make_dummy",
        {"seq_lens[num_reqs:] = 0": "seq_lens[num_reqs:] = 1"},
    ),
    "long-chunks": (
        Scheduler,
        "_effective_long_prefill_threshold",
        {"threshold <= 0": "True", "return threshold": "return 0"},
    ),
    "preempted-images": (
        Scheduler,
        "_preempt_request",
        {"self.encoder_cache_manager.free(request)": ""},
    ),
    "window-never-freed": (
        *ALLOCATE,
        {"max(0, total_computed_tokens - request.num_in_flight_tokens)": "0"},
    ),
    "window-freed-in-flight": (*ALLOCATE, {" - request.num_in_flight_tokens)": ")"}),
    "window-admitted-whole": (*ALLOCATE, {"apply_admission_cap=True": "apply_admission_cap=False"}),
    "loads-reserve-nothing": (*ALLOCATE, {"() - reserved_blocks": "()"}),
    "watermark-adds-blocks": (
        *ALLOCATE,
        {"watermark_blocks = self.watermark_blocks": "watermark_blocks = -self.watermark_blocks"},
    ),
    "kept-file-deleted": (
        connector_module(),
        "cleanup_hidden_states",
        {"not keep_hidden_states": "1"},
    ),
    "decodes-counted-twice": (
        *GDN_BUILD,
        {"- num_decode_tokens\n            )\n        num_spec": ")\n        num_spec"},
    ),
    "dynamic-drafts": (
        Scheduler,
        "schedule",
        {"self.dynamic_sd_lookup[": "1 + self.dynamic_sd_lookup["},
    ),
    "own-path-ignored": (connector(), "build_connector_meta", {"custom_path or ": ""}),
    "needless-lock": (connector(), "wait_for_save", {"not self.use_lock or ": ""}),
    "window-of-first-group": (
        "vllm.v1.worker.gpu.block_table:BlockTables",
        "init_block_table_layout_tensors",
        {"self._sliding_window_reach,": "self._sliding_window_reach[:1] * len(self.block_sizes),"},
    ),
    "dummy-past-the-limit": (*DUMMY_RUN, {"num_reqs * self.max_model_len)": "num_tokens)"}),
    "dummy-logits": (
        "vllm.v1.worker.gpu.input_batch:InputBatch",
        "make_dummy",
        {"num_reqs + 1] - 1": "num_reqs + 1] * 0"},
    ),
    "staged-past-the-graph": (
        GDN_BUILD[0],
        "_stage_decode",
        {"and num_decodes <= self.decode_cudagraph_max_bs": ""},
    ),
    "split-by-encoder-cache": (Scheduler, "schedule", {"and num_new_tokens > 0\n": "and False\n"}),
    "lookahead-while-loading": (Scheduler, "schedule", {"0 if limit_lookahead_tokens else ": ""}),
    "clipped-draft-padding": (Scheduler, "schedule", {"!= 1 + self.num_spec_tokens": "is None"}),
    "replay-counted-twice": (Scheduler, "schedule", {"tokens - num_replay_tokens, 0": "tokens, 0"}),
    "rows-of-earlier-batch": (
        "vllm.v1.worker.gpu.block_table:BlockTables",
        "gather_block_tables",
        {"max(num_rows, self._num_dirty_rows)": "num_rows"},
    ),
    "eos-ignored": (*CHECK_STOP, {"== sampling_params.eos_token_id": "is None"}),
    "lone-decode": (
        *MAMBA_BUILD,
        {"num_decodes > 0 and self.use_": "num_decodes > 1 and self.use_"},
    ),
    "load-beside-a-write": (Scheduler, "__init__", {"self.defer_block_free = True": "pass"}),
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

elif condition == "draft-slots":
    # Either of these two guards is enough, so both are removed.
    rewrite(Scheduler, "schedule", {"spec.max_num_new_slots_for_drafting if": "0 if"})
    rewrite(
        resolve_name(
            "vllm.v1.worker.gpu.spec_decode.standalone_ar.speculator:StandaloneARSpeculator"
        ),
        "__init__",
        {"max = self.max_num_tokens + self.max_num_reqs": "max = self.max_num_tokens"},
    )

elif condition == "image":

    @around(utils, "_merge_multimodal_embeddings")
    def leave_the_placeholders(merge, inputs_embeds, *arguments, **named):
        return inputs_embeds

else:
    owner, name, edits = EDITS[condition]
    rewrite(resolve_name(owner) if isinstance(owner, str) else owner, name, edits)
