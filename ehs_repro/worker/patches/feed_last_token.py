"""Fix: make model runner V1 continue from the last sampled token after it accepts a draft."""

from typing import Any

import torch
from vllm.v1.spec_decode.extract_hidden_states import ExtractHiddenStatesProposer

from ehs_repro.worker.planting import around


@around(ExtractHiddenStatesProposer, "prepare_next_token_ids_padded")
def use_last_sampled_token(prepare: Any, proposer: Any, *args: Any) -> Any:
    sampled = next(each for each in args if torch.is_tensor(each))  # Its index varies by release.
    counts = (sampled >= 0).sum(dim=1)
    last = sampled.gather(1, (counts[:, None] - 1).clamp_min(0))
    tokens, valid = prepare(proposer, *(last if each is sampled else each for each in args))
    return tokens, valid * counts.to(valid.dtype)
