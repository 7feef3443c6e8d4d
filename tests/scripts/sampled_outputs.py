"""A patch that gives each request its own temperature and seed, and saves its tokens and drafts.

The output goes to sampled.json. If CHANGES_A_RUNNING_REQUEST is set, the host also changes every
seed each time it uploads the seeds to the GPU.
"""

import itertools
import json
from collections import defaultdict
from pathlib import Path

from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.worker.gpu.async_utils import AsyncOutput
from vllm.v1.worker.gpu.sample.states import SamplingStates
from vllm.v1.worker.gpu.spec_decode.utils import DraftTokensHandler

from ehs_repro.worker.compat import drafting
from ehs_repro.worker.planting import around

CHANGES_A_RUNNING_REQUEST = False
numbers, tokens, drafts = itertools.count(1), {}, defaultdict(list)
# Disable the harness's draft observer, which would wait for the drafter and replace its drafts.
drafting.when_drafter_is_loaded = lambda observe: None


@around(LLMEngine, "add_request")
def add_request(original, engine, name, prompt, sampling):
    number = next(numbers)
    settings = {"max_tokens": sampling.max_tokens, "ignore_eos": True, "detokenize": False}
    sampled = type(sampling)(temperature=0.5 + number % 3 / 2, seed=number, **settings)
    return original(engine, name, prompt, sampled)


@around(AsyncOutput, "__init__")
def copy_on_the_main_stream(original, output, **arguments):
    """Copy each step's output on the main stream.

    On a separate stream, the next step's copy would run immediately and force the drafter to
    finish.
    """
    original(output, **arguments | {"copy_stream": arguments["main_stream"]})


@around(DraftTokensHandler, "set_draft_tokens")
def set_draft_tokens(original, handler, batch, proposed):
    for request, request_drafts in zip(batch.req_ids, proposed.clone(), strict=False):
        drafts[request.partition("-")[0]].append(request_drafts)
    original(handler, batch, proposed)


@around(LLMEngine, "step")
def step(original, engine):
    outputs = original(engine)
    tokens.update({each.request_id: list(each.outputs[0].token_ids) for each in outputs})
    if not engine.has_unfinished_requests():
        # Leave out each request's last drafts, because no step verifies them.
        verified = {
            name: [each.tolist() for each in request_drafts[:-1]]
            for name, request_drafts in drafts.items()
        }
        Path("sampled.json").write_text(json.dumps({"tokens": tokens, "drafts": verified}))
    return outputs


@around(SamplingStates, "apply_staged_writes")
def apply_staged_writes(original, states):
    states.seeds.np += CHANGES_A_RUNNING_REQUEST
    original(states)
