"""Fix: make model runner V1 feed the drafter the prompt token that follows a prefill chunk."""

from typing import Any
from unittest import mock

import numpy as np
from vllm.v1.spec_decode.eagle import SpecDecodeBaseProposer
from vllm.v1.worker.gpu_model_runner import GPUModelRunner

from ehs_repro.worker.planting import around

_scheduled: dict[str, int] = {}


@around(GPUModelRunner, "execute_model")
def remember_scheduled_tokens(
    execute: Any, runner: Any, batch: Any, *args: Any, **kwargs: Any
) -> Any:
    _scheduled.clear()
    _scheduled.update(batch.num_scheduled_tokens)
    return execute(runner, batch, *args, **kwargs)


@around(SpecDecodeBaseProposer, "prepare_next_token_ids_padded")
def use_next_prompt_token(
    prepare: Any, proposer: Any, sampled: Any, requests: Any, batch: Any, *rest: Any
) -> Any:
    count = batch.num_reqs
    ends = batch.num_computed_tokens_cpu[:count] + [_scheduled[id_] for id_ in batch.req_ids]
    known = np.minimum(batch.num_tokens_no_spec[:count], ends + 1)
    with mock.patch.object(batch, "num_tokens_no_spec", known):
        return prepare(proposer, sampled, requests, batch, *rest)
