"""Hooks through which the harness watches vLLM's scheduler and workers.

The `when_*` hooks are installed on vLLM's classes, so every forked process inherits them.
"""

import copy
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from ...cases.engine import is_quantized_cache
from ...formats.events import RunnerBuilt, SchedulerBuilt, SchedulerLimits
from ...results import Condition
from ...virtual_gpu import around
from . import cache_groups, offloading, releases, storage

CAPTURE_LIST = re.compile("aux_hidden_states?$")
_KERNELS = re.compile(r"vllm\.model_executor\.(kernels\.linear|layers\.fused_moe\.experts)\.")
_KERNEL_HOLDERS = re.compile(r"vllm\.model_executor\.(kernels|layers\.(fused_moe|quantization))\.")
_KERNEL_DEPTH = 4
"""The most attributes between a layer and its kernel, as in quant_method.kernel.impl.experts."""


def when_scheduler_is_built(attach: Callable[["Scheduler"], object]) -> None:
    """Call `attach` with each engine core's scheduler, once the core is initialised."""
    from vllm.v1.engine.core import EngineCore

    @around(EngineCore, "__init__")
    def build(initialise: Any, core: Any, *args: Any, **kwargs: Any) -> None:
        initialise(core, *args, **kwargs)
        attach(Scheduler(core.scheduler))


def when_worker_starts(attach: Callable[[int, int], object]) -> None:
    """Call `attach(data_parallel_rank, global_rank)` in each worker, before device setup."""
    from vllm.v1.worker import gpu_worker

    @around(gpu_worker.Worker, "init_device")
    def start(initialise: Any, worker: Any) -> Any:
        attach(*_ranks(worker.vllm_config, worker.rank))
        return initialise(worker)


def _ranks(config: Any, worker: int = 0) -> tuple[int, int]:
    """Return the data-parallel rank and the global rank of one of an engine's workers."""
    # For a dense model every engine reports `data_parallel_rank` 0, so prefer
    # `data_parallel_index`.
    parallel = config.parallel_config
    engine = getattr(parallel, "data_parallel_index", parallel.data_parallel_rank)
    return engine, engine * parallel.world_size + worker


def when_worker_is_ready(attach: Callable[["Worker"], object]) -> None:
    """Call `attach` with each worker, after its warm-up and graph capture."""
    from vllm.v1.worker import gpu_worker

    @around(gpu_worker.Worker, "compile_or_warm_up_model")
    def warm_up(run: Any, worker: Any) -> Any:
        result = run(worker)
        attach(Worker(worker))
        return result


def seed_request_ids() -> None:
    """Make the random suffixes of vLLM's request ids the same in every run.

    vLLM frees the blocks of finished requests in the order of a set of their ids. With random ids,
    later requests would get other blocks in each run, and a failure might not recur in its replay.
    """
    from vllm.v1.engine import input_processor

    seeded = random.Random(0)
    around(input_processor, "random_uuid", optional=True)(lambda _: seeded.randbytes(8).hex())


def when_compiler_pass_matches(observe: Callable[[str], object]) -> None:
    """Call `observe` with the class name of each of vLLM's fusion passes that rewrites a graph."""
    from vllm.compilation.passes.vllm_inductor_pass import VllmInductorPass

    @around(VllmInductorPass, "end_and_log")
    def end(log: Any, graph_pass: Any) -> None:
        if getattr(graph_pass, "matched_count", 0):
            observe(type(graph_pass).__name__)
        log(graph_pass)


def _call_within(
    owner: Any, name: str, context: Callable[[], AbstractContextManager[object]]
) -> None:
    """Run each call of the method `name` of `owner` inside `context()`."""

    @around(owner, name)
    def within(method: Any, *args: Any, **kwargs: Any) -> Any:
        with context():
            return method(*args, **kwargs)


def _name_of_backend(kind: Any) -> str:
    try:
        return kind.get_name()
    except NotImplementedError:
        return kind.__name__


def _is_quantized(weight: Any) -> bool:
    return weight.dim() > 1 and (weight.itemsize == 1 or str(weight.dtype) == "torch.int32")


def _true_conditions(conditions: dict[Condition, object]) -> list[Condition]:
    """Return the keys of the dict whose values are truthy."""
    return [condition for condition, holds in conditions.items() if holds]


def _inputs_of(request: Any) -> list[Condition]:
    return _true_conditions(
        {
            "image": request.mm_features,
            "prompt-embeds": request.prompt_embeds is not None,
            "mixed-prompt": getattr(request, "prompt_is_token_ids", None),
            "lora": request.lora_request,
            "cache-salt": request.cache_salt,
        }
    )


class BlockHolder(NamedTuple):
    """A request that holds KV-cache blocks."""

    name: str
    blocks: list[list[int]]
    """The block ids in each KV-cache group."""
    computed: int
    """The number of computed tokens, including those scheduled in this step."""
    known: int
    """The number of prompt and output tokens so far."""
    inputs: list[Condition]
    """The request's inputs other than token ids, such as "image" or "lora"."""


class Scheduler:
    """Gives the harness access to vLLM's scheduler, hiding the differences between releases.

    The attribute `place` is the pair (data-parallel rank of the scheduler's engine, global rank of
    that engine's first worker).
    """

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.place = _ranks(scheduler.vllm_config)
        self._checked_hashes: dict[str, int] = {}
        """For each unfinished request, the number of its block hashes when they were checked."""

    def describe(self) -> SchedulerBuilt:
        """Return an event with the scheduler's cache layout and settings."""
        config, cache = self._scheduler.vllm_config, self._scheduler.kv_cache_config
        speculation = config.speculative_config
        groups = [*map(cache_groups.describe, cache.kv_cache_groups)]
        return SchedulerBuilt(
            groups=groups,
            block_size=config.cache_config.block_size,
            num_blocks=cache.num_blocks,
            max_model_len=config.model_config.max_model_len,
            lookahead=self._scheduler.num_lookahead_tokens,
            prefill_lookahead=getattr(config, "num_prefill_lookahead_tokens", 1) or 1,
            draft_tokens=speculation.num_speculative_tokens if speculation else 0,
            graph_sizes=config.compilation_config.cudagraph_capture_sizes or [],
            widest_window=max(map(cache_groups.widest_window, cache.kv_cache_groups)),
            enforce_eager=config.model_config.enforce_eager,
            has_prefix_cache=config.cache_config.enable_prefix_caching,
            pid=os.getpid(),
            conditions=_true_conditions(
                {
                    "async-scheduling": config.scheduler_config.async_scheduling,
                    "custom-paths": storage.allows_custom_paths(config.kv_transfer_config),
                    "hybrid-cache": any(group.is_recurrent for group in groups),
                    **offloading.settings_of(self._scheduler),
                }
            ),
        )

    def limits(self) -> SchedulerLimits:
        """Return the configured limits on a batch. This needs vLLM 0.34 or later."""
        config = self._scheduler.vllm_config
        own, speculation = config.scheduler_config, config.speculative_config
        is_adaptive = getattr(own, "long_prefill_token_threshold_adaptive", False)
        return SchedulerLimits(
            max_num_seqs=own.max_num_seqs,
            max_num_scheduled_tokens=own.max_num_scheduled_tokens or own.max_num_batched_tokens,
            max_num_batched_tokens=own.max_num_batched_tokens,
            long_prefill_token_threshold=0 if is_adaptive else own.long_prefill_token_threshold,
            enable_chunked_prefill=own.enable_chunked_prefill,
            drafting_slots=speculation.max_num_new_slots_for_drafting if speculation else 0,
            prefix_replay_tokens=getattr(self._scheduler, "prefix_replay_tokens", 0),
        )

    def after_each_schedule(
        self, observe: Callable[[dict[str, int], dict[str, int], list[str]], None]
    ) -> None:
        """Call `observe(tokens, drafts, preempted_requests)` after each scheduling step.

        `tokens` and `drafts` give the numbers that are scheduled, by request.
        """

        @around(self._scheduler, "schedule")
        def schedule(decide: Any, *args: Any, **kwargs: Any) -> Any:
            output = decide(*args, **kwargs)
            preempted = map(storage.sequence_name, output.preempted_req_ids or ())
            tokens = {
                storage.sequence_name(id_): n for id_, n in output.num_scheduled_tokens.items()
            }
            drafts = {
                storage.sequence_name(id_): len(own)
                for id_, own in output.scheduled_spec_decode_tokens.items()
            }
            observe(tokens, drafts, sorted(preempted))
            return output

    def holders(self, scheduled: dict[str, int]) -> Iterator[BlockHolder]:
        """Yield each scheduled or partly computed request that holds KV-cache blocks.

        `scheduled` maps request names to the number of tokens scheduled in this step.
        """
        for id_, request in self._scheduler.requests.items():
            if (name := storage.sequence_name(id_)) in scheduled or request.num_computed_tokens:
                blocks = self._scheduler.kv_cache_manager.get_block_ids(id_)
                if any(blocks):
                    computed, known = request.num_computed_tokens, request.num_tokens
                    yield BlockHolder(name, list(blocks), computed, known, _inputs_of(request))

    def holding_images(self, names: list[str]) -> list[str]:
        """Return those of the named requests that hold an entry of the encoder cache."""
        held_by = self._scheduler.encoder_cache_manager.get_cached_input_ids
        requests = self._scheduler.requests.items() if names else ()
        holding = {storage.sequence_name(id_) for id_, request in requests if held_by(request)}
        return [name for name in names if name in holding]

    def wrongly_hashed(self) -> list[str]:
        """Return the requests whose block hashes differ from those of a new request like them.

        vLLM hashes a prompt all at once, and the generated tokens one block at a time. A request is
        checked again only when it has gained a hash.
        """
        requests, checked, differing = self._scheduler.requests, self._checked_hashes, []
        self._checked_hashes = {id_: len(request.block_hashes) for id_, request in requests.items()}
        for id_, request in requests.items():
            if checked.get(id_) == len(request.block_hashes):
                continue
            fresh = copy.copy(request)
            fresh.block_hashes = []
            fresh.update_block_hashes()
            if fresh.block_hashes != request.block_hashes:
                differing.append(storage.sequence_name(id_))
        return differing

    def shuffle_free_blocks(self) -> None:
        """Shuffle the free-block queue, as long use would, by allocating and freeing every block.

        The block with the highest id will be allocated next.
        """
        pool = self._scheduler.kv_cache_manager.block_pool
        *others, highest = pool.get_new_blocks(self.free_blocks())
        random.Random(0).shuffle(others)
        pool.free_blocks([highest, *others])

    def free_blocks(self) -> int:
        """Return the number of free KV-cache blocks."""
        return self._scheduler.kv_cache_manager.block_pool.get_num_free_blocks()


class Worker:
    """Gives the harness access to one rank's vLLM worker, hiding differences between releases.

    `batch` numbers the worker's non-empty batches from 0, and holds the latest one's number.
    `is_idling` is True while an idle data-parallel rank runs a dummy batch. `holds_states` is True
    if this rank has the hidden-state cache.
    """

    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self.layers: dict[str, Any] = worker.vllm_config.compilation_config.static_forward_context
        caches = (name for name, layer in self.layers.items() if storage.is_cache_layer(layer))
        self._cache_name = next(caches, None)
        self.batch, self.is_idling = -1, False
        self.holds_states = self._cache_name is not None
        self.is_eager = worker.vllm_config.model_config.enforce_eager

        @around(worker, "execute_model")
        def count(execute: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            self.batch += scheduled.total_num_scheduled_tokens > 0
            return execute(scheduled, *args, **kwargs)

    def before_dummy_batch(self, observe: Callable[[], None]) -> None:
        """Call `observe` before each dummy batch, which an idle data-parallel rank runs."""

        @around(self._worker, "execute_dummy_batch")
        def idle(execute: Any, *args: Any, **kwargs: Any) -> Any:
            observe()
            self.is_idling = True
            try:
                return execute(*args, **kwargs)
            finally:
                self.is_idling = False

    def describe(self) -> RunnerBuilt:
        """Return an event that describes the model runner.

        The event holds the runner's version (V1 or V2), the width of its block tables, the
        hidden-state cache's shape, the attention backends and whether CUDA graphs are on.
        """
        runner = self._worker.model_runner
        is_v2 = hasattr(runner, "block_tables")
        if is_v2:
            tables = runner.block_tables.block_tables
            splits = getattr(runner.block_tables, "blocks_per_kv_block", [1] * len(tables))
            columns = [table.gpu.shape[1] // n for table, n in zip(tables, splits, strict=True)]
        else:
            columns = [
                table.block_table.gpu.shape[1] // getattr(table, "blocks_per_kv_block", 1)
                for table in runner.input_batch.block_table.block_tables
            ]
        shape = self.state_cache().shape[:2] if self._cache_name else None
        mode = self._worker.vllm_config.compilation_config.cudagraph_mode
        return RunnerBuilt(
            runner="v2" if is_v2 else "v1",
            table_columns=columns,
            cache_shape=shape,
            attention_backends=self._attention_backends(),
            has_graphs=mode.name != "NONE",
            pid=os.getpid(),
            conditions=["runner-v2" if is_v2 else "runner-v1", *self._conditions()],
        )

    def _attention_backends(self) -> list[str]:
        own = [layer for name, layer in self.layers.items() if name != self._cache_name]
        kinds = {layer.get_attn_backend() for layer in own if hasattr(layer, "get_attn_backend")}
        return sorted({_name_of_backend(kind) for kind in kinds})

    def kernel_classes(self) -> set[str]:
        """Return the names of the MoE and quantized matmul kernels that vLLM chose for the model.

        Each quantization method keeps its kernel under another attribute, so they are found by the
        package that defines their class.
        """
        modules = self._worker.get_model().modules()
        holders = {id(each): each for each in modules}
        for _ in range(_KERNEL_DEPTH):
            values = [
                v for each in holders.values() for v in getattr(each, "__dict__", {}).values()
            ]
            holders |= {id(v): v for v in values if _KERNEL_HOLDERS.match(type(v).__module__)}
        kinds = {type(each) for each in holders.values()}
        names = {kind.__name__ for kind in kinds if _KERNELS.match(kind.__module__)}
        return {name for name in names if not name.endswith("Config")}

    def _conditions(self) -> list[Condition]:
        from vllm.distributed import get_pp_group, get_tp_group

        dtypes = [getattr(layer, "kv_cache_dtype", "") for layer in self.layers.values()]
        parallel = self._worker.vllm_config.parallel_config
        weights = self._worker.get_model().parameters()
        return _true_conditions(
            {
                "fp8-cache": any(str(dtype).startswith("fp8") for dtype in dtypes),
                "quantized-cache": any(map(is_quantized_cache, dtypes)),
                "float16": str(self._worker.vllm_config.model_config.dtype) == "torch.float16",
                "quantized-layers": any(_is_quantized(weight) for weight in weights),
                "tensor-ranks": get_tp_group().rank_in_group > 0,
                "pipeline-stages": get_pp_group().rank_in_group > 0,
                "sequence-parallel": parallel.use_sequence_parallel_moe,
            }
        )

    def state_cache(self) -> Any:
        """Return the hidden-state cache, viewed as [blocks, block size, layers, hidden]."""
        assert self._cache_name, "vLLM did not build a cache layer for the hidden states"
        return releases.by_slot(releases.layer_cache(self.layers[self._cache_name]))

    def around_forward(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        """Run each of the worker's `execute_model` calls inside `context()`."""
        _call_within(self._worker, "execute_model", context)

    def around_sampling(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        """Run each of the worker's `sample_tokens` calls, which also draft, inside `context()`."""
        _call_within(self._worker, "sample_tokens", context)

    def around_model(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        """Run each call of the target model's `forward` inside `context()`."""
        _call_within(self._worker.get_model(), "forward", context)

    def around_cache_write(self, context: Callable[[Any], AbstractContextManager[object]]) -> None:
        """Run each write to the hidden-state cache inside `context(slot_mapping)`.

        The hook wraps the cache layer's `forward`, so it still runs when a patch replaces one of
        the functions that perform the write.
        """
        from vllm.forward_context import get_forward_context

        assert self._cache_name

        @around(self.layers[self._cache_name], "forward")
        def within(write: Any, rows: Any) -> Any:
            if (slots := get_forward_context().slot_mapping.get(self._cache_name)) is None:
                return write(rows)
            with context(slots):
                return write(rows)
