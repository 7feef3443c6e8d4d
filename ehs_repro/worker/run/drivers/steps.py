"""Steps an in-process engine, adding and aborting requests at the steps that the case gives."""

from collections import defaultdict

from ....formats.events import PromptScored, Stalled, Stepped
from ...compat.requests import Output, SteppedEngine, sampling_options
from ...process import progress
from ...process.event_log import emit
from .client import Client
from .expected_outputs import Call
from .late_writers import delay_writers

# Keep stepping after the last request finishes. A connector saves a step or two later, and frees
# the request's blocks after that.
_STEPS_TO_SAVE = 4
_STEPS_WITHOUT_WORK = 200


def _record_output(output: Output, call: Call, client: Client) -> None:
    """Log the new tokens in one output of an engine step.

    If the request has finished, give its `kv_transfer_params` to `client`, which then tries to read
    the saved hidden states.
    """
    for completion in output.completions:
        expected = call.outputs[completion.index]
        new = slice(expected.generated, None)
        expected.answer(completion.tokens[new], completion.logprobs[new], output.finished)
        if call.stop and completion.stop_reason == call.stop:
            expected.reach("stop-string")
    if output.finished:
        if call.request.prompt_logprobs:
            emit(PromptScored(request=call.name, logprobs=output.prompt_logprobs))
        client.receive(call, [output.transfer_params or {}])


def run_requests(engine: SteppedEngine, calls: list[Call], client: Client) -> bool:
    """Step the engine until all calls finish, adding and aborting each call at its given step.

    Return False if the engine stalled: it had unfinished requests, but scheduled nothing for
    `_STEPS_WITHOUT_WORK` steps in a row.
    """
    arrivals, aborts = defaultdict(list), defaultdict(list)
    for call in calls:
        arrivals[call.request.arrive_step].append(call)
        aborts[call.request.abort_step].append(call)
    by_name = {call.name: call for call in calls}
    step = quiet_steps = stalled_steps = 0
    while arrivals or quiet_steps < _STEPS_TO_SAVE:
        for call in arrivals.pop(step, []):
            call.announce()
            options = sampling_options(call.request.n, call.request.max_tokens, call.stop)
            options |= {"prompt_logprobs": 0} if call.request.prompt_logprobs else {}
            engine.add(call.name, call.inputs[0], options, call.transfer_params)
        for call in aborts.pop(step, []):
            if call.abort():
                engine.abort(call.name)
        busy, before = engine.is_busy(), progress.batches
        with delay_writers(client.poll):
            for output in engine.step():
                _record_output(output, by_name[output.name], client)
            client.poll()
        emit(Stepped())
        step += 1
        quiet_steps = 0 if busy else quiet_steps + 1
        stalled_steps = stalled_steps + 1 if busy and progress.batches == before else 0
        if stalled_steps == _STEPS_WITHOUT_WORK:
            emit(Stalled(steps=stalled_steps))
            return False
    return True
