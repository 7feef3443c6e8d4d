"""Feeds requests to an engine in this process, step by step, as a case scripts them."""

from collections import defaultdict

from ....formats.events import PromptScored, Stalled, Stepped
from ...compat.requests import Output, SteppedEngine, sampling_options
from ...process import progress
from ...process.event_log import emit
from .client import Client
from .expected_outputs import Call
from .late_writers import writers_held

# A connector saves a step or two after a request ends, and frees its blocks after that.
_STEPS_TO_SAVE = 4
_STEPS_WITHOUT_WORK = 200


def _take(output: Output, call: Call, client: Client) -> None:
    for completion in output.completions:
        ticket = call.tickets[completion.index]
        new = slice(ticket.generated, None)
        ticket.answer(completion.tokens[new], completion.logprobs[new], output.finished)
        if call.stop and completion.stop_reason == call.stop:
            ticket.reach("stop-string")
    if output.finished:
        if call.request.prompt_logprobs:
            emit(PromptScored(request=call.name, logprobs=output.prompt_logprobs))
        client.receive(call, [output.transfer_params or {}])


def play(engine: SteppedEngine, calls: list[Call], client: Client) -> bool:
    """Whether the engine got to the end."""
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
            if call.give_up():
                engine.abort(call.name)
        busy, before = engine.is_busy(), progress.batches
        with writers_held(client.look):
            for output in engine.step():
                _take(output, by_name[output.name], client)
            client.look()
        emit(Stepped())
        step += 1
        quiet_steps = 0 if busy else quiet_steps + 1
        stalled_steps = stalled_steps + 1 if busy and progress.batches == before else 0
        if stalled_steps == _STEPS_WITHOUT_WORK:
            emit(Stalled(steps=stalled_steps))
            return False
    return True
