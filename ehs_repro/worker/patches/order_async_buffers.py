"""Fix: stop model runner V1 from rewriting or freeing buffers that the GPU may still be reading.

These races occur only with async scheduling.
"""

from typing import Any

import torch
from vllm.v1.spec_decode.extract_hidden_states import ExtractHiddenStatesProposer as Proposer
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ehs_repro.worker.planting import around


@around(Proposer, "prepare_next_token_ids_padded")
def wait_for_previous_upload(prepare: Any, proposer: Any, *args: Any, **kwargs: Any) -> Any:
    uploaded = vars(proposer).setdefault("uploaded", torch.cuda.Event())
    uploaded.synchronize()
    prepared = prepare(proposer, *args, **kwargs)
    uploaded.record()
    return prepared


@around(GPUModelRunner, "_update_states")
def correct_after_the_upload(update: Any, runner: Any, *args: Any) -> Any:
    correct = update(runner, *args)
    return correct and (lambda: (runner.prepare_inputs_event.synchronize(), correct()))


@around(GPUModelRunner, "_copy_valid_sampled_token_count")
def keep_counts_until_copied(copy: Any, runner: Any, tokens: Any, counts: Any) -> None:
    copy(runner, tokens, counts)
    if runner.valid_sampled_token_count_event is not None:
        counts.record_stream(runner.valid_sampled_token_count_copy_stream)
