"""The part of a standalone bug reproduction script that sends requests to `vllm.LLM`."""

from typing import Any

import torch
from vllm import LLM, SamplingParams

from .sampling import sampling_options
from .settings import ENGINE, REQUESTS, STEPS


def run(model: Any) -> dict[str, Any]:
    """Step the engine, adding and aborting each request at its scheduled step.

    Return the kv_transfer_params of each reply, by request id.
    """
    engine, replies = LLM(**ENGINE).llm_engine, {}
    for step in range(STEPS):
        for name, request in REQUESTS.items():
            if request.get("arrive_step", 0) == step:
                prompt = {"prompt_token_ids": request["prompt"]}
                if request.get("prompt_embeds"):
                    embed = model.get_input_embeddings()
                    prompt = {"prompt_embeds": embed(torch.tensor(request["prompt"]))}
                extra = {"kv_transfer_params": request.get("kv_transfer_params", {})}
                sampling = SamplingParams(**sampling_options(request), extra_args=extra)
                sampling.output_kind = type(sampling.output_kind).FINAL_ONLY
                engine.add_request(name, prompt, sampling)
            if request.get("abort_step") == step:
                engine.abort_request([name])
        for output in engine.step():
            replies[output.request_id] = output.kv_transfer_params
    return replies
