"""Fix: make model runner V1 use token id 0 for a prompt token that was given as an embedding.

The saved file is correct only if `count-embeddings` is applied too.
"""

from typing import Any

from vllm.v1.worker.gpu_input_batch import CachedRequestState

from ehs_repro.worker.planting import around


@around(CachedRequestState, "get_token_id")
def token_id_or_placeholder(get: Any, request: Any, index: int) -> int:
    is_embedded = request.prompt_token_ids is None and index < request.num_prompt_tokens
    return 0 if is_embedded else get(request, index)
