"""Fix: a reply with several completions, or several prompts, names the file of each."""

from typing import Any

from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.v1.engine.output_processor import RequestState

from ehs_repro.worker.planting import around, rewrite

_PARENT = "outputs, finished = self.parent_req"
_GATHER = (
    "told = vars(self.parent_req).setdefault('told', []); told.append(kv_transfer_params); "
    "kv_transfer_params = (kv_transfer_params or {}) | {'completions': told}; "
)

rewrite(RequestState, "make_request_output", {_PARENT: _GATHER + _PARENT})


@around(OpenAIServingCompletion, "request_output_to_completion_response")
def gather_prompts(
    respond: Any, serving: Any, outputs: list[Any], *args: Any, **kwargs: Any
) -> Any:
    response = respond(serving, outputs, *args, **kwargs)
    if response.kv_transfer_params:
        response.kv_transfer_params["prompts"] = [dict(each.kv_transfer_params) for each in outputs]
    return response
