"""Fix: model runner V1 uses a placeholder id for a prompt token given as an embedding.

The saved file is correct only if `count-embeddings` is applied too.
"""

from typing import Any

from vllm.v1.worker.gpu_input_batch import CachedRequestState

from ehs_repro.worker.planting import around


@around(CachedRequestState, "get_token_id")
def or_placeholder(get: Any, request: Any, index: int) -> int:
    is_embedded = request.prompt_token_ids is None and index < request.num_prompt_tokens
    return 0 if is_embedded else get(request, index)
