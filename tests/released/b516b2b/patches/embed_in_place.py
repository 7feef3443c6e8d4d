"""Fix: a multimodal model on the Transformers backend keeps its embeddings at one address."""

from typing import Any

import torch
from vllm.model_executor.models.transformers.base import Base

from ehs_repro.worker.planting import around


@around(Base, "forward")
def embed_first(
    forward: Any, model: Any, input_ids: Any, positions: Any, *rest: Any, **named: Any
) -> Any:
    if input_ids is None or named.get("inputs_embeds") is not None:
        return forward(model, input_ids, positions, *rest, **named)
    embeddings = model.embed_input_ids(input_ids)
    if not hasattr(model, "fixed_embeddings"):  # The first batch is the largest.
        model.fixed_embeddings = torch.empty_like(embeddings)
    named["inputs_embeds"] = model.fixed_embeddings[: len(embeddings)].copy_(embeddings)
    return forward(model, None, positions, *rest, **named)
