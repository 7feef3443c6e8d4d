"""Fix: after an accepted draft, model runner V1 continues from the last sampled token."""

from typing import Any

import torch
from vllm.v1.spec_decode.extract_hidden_states import ExtractHiddenStatesProposer

from ehs_repro.worker.planting import around


@around(ExtractHiddenStatesProposer, "prepare_next_token_ids_padded")
def from_the_last(prepare: Any, proposer: Any, *args: Any) -> Any:
    sampled = next(each for each in args if torch.is_tensor(each))  # Its index varies by release.
    counts = (sampled >= 0).sum(dim=1)
    last = sampled.gather(1, (counts[:, None] - 1).clamp_min(0))
    tokens, valid = prepare(proposer, *(last if each is sampled else each for each in args))
    return tokens, valid * counts.to(valid.dtype)
