"""Feeds requests to an engine in this process, step by step, as a case scripts them."""

from collections import defaultdict
from typing import Any

from ...events import Aborted, Added, Answered, Stalled, Stepped
from .. import progress
from ..compat.requests import SteppedEngine
from ..event_log import emit
from .client import Client, Ticket
from .late_writers import writers_held

# A connector saves a step or two after a request ends, and frees its blocks after that.
_STEPS_TO_SAVE = 4
_STEPS_WITHOUT_WORK = 200


def play(engine: SteppedEngine, tickets: list[Ticket], client: Client) -> bool:
    """Whether the engine got to the end."""
    arrivals, aborts = defaultdict(list), defaultdict(list)
    for ticket in tickets:
        arrivals[ticket.request.arrive_step].append(ticket)
        aborts[ticket.request.abort_step].append(ticket)
    by_name = {ticket.name: ticket for ticket in tickets}
    step = quiet_steps = stalled_steps = 0
    while arrivals or quiet_steps < _STEPS_TO_SAVE:
        for ticket in arrivals.pop(step, []):
            emit(Added(request=ticket.name, index=ticket.index, prompt=ticket.prompt))
            engine.add(ticket.name, ticket.input, ticket.request)
        for ticket in aborts.pop(step, []):
            if not ticket.finished:
                ticket.aborted = True
                emit(Aborted(request=ticket.name))
                engine.abort(ticket.name)
        busy, before = engine.is_busy(), progress.batches
        with writers_held(client.look):
            for output in engine.step():
                ticket = by_name[output.name]
                new, ticket.generated = slice(ticket.generated, None), len(output.tokens)
                answer: dict[str, Any] = {
                    "tokens": output.tokens[new],
                    "logprobs": output.logprobs[new],
                }
                emit(Answered(request=ticket.name, finished=output.finished, **answer))
                if output.finished:
                    ticket.finished = True
                    client.receive(ticket, output.transfer_params)
            client.look()
        emit(Stepped())
        step += 1
        quiet_steps = 0 if busy else quiet_steps + 1
        stalled_steps = stalled_steps + 1 if busy and progress.batches == before else 0
        if stalled_steps == _STEPS_WITHOUT_WORK:
            emit(Stalled(steps=stalled_steps))
            return False
    return True
