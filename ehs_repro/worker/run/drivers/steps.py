"""Steps an in-process engine, adding and aborting requests at the steps that the case gives."""

import time
from collections import defaultdict

from ....formats.events import PromptScored, Retained, Stalled, Stepped
from ...compat.requests import Output, SteppedEngine, sampling_options
from ...process import progress
from ...process.event_log import emit
from .adapters import Adapters
from .client import Client
from .expected_outputs import Call
from .late_writers import delay_writers

# Keep stepping after the last request finishes. A connector saves a step or two later, and frees
# the request's blocks after that.
_STEPS_TO_SAVE = 4
_STEPS_WITHOUT_WORK = 200
_SECONDS_TO_RELEASE = 2


def _record_output(output: Output, call: Call, client: Client) -> None:
    """Log the new tokens in one output of an engine step.

    If the request has finished, give its `kv_transfer_params` to `client`, which then tries to read
    the saved hidden states.
    """
    for completion in output.completions:
        expected = call.outputs[completion.index]
        new = slice(expected.generated, None)
        reasons = completion.finish_reason, completion.stop_reason
        expected.answer(completion.tokens[new], completion.logprobs[new], *reasons)
        if call.stop and completion.stop_reason == call.stop:
            expected.reach("stop-string")
    if output.finished:
        if call.request.prompt_logprobs:
            emit(PromptScored(request=call.name, logprobs=output.prompt_logprobs))
        client.receive(call, [output.transfer_params or {}])


class _Stepper:
    """Adds calls to an engine and steps it, passing each output on to `client`."""

    def __init__(self, engine: SteppedEngine, client: Client, adapters: Adapters) -> None:
        self._engine, self._client, self._adapters = engine, client, adapters
        self._calls: dict[str, Call] = {}
        self._quiet_steps = self._steps_without_work = self._steps_without_output = 0
        self._tokens_requested = 0

    @property
    def has_finished(self) -> bool:
        return self._quiet_steps >= _STEPS_TO_SAVE

    @property
    def stall(self) -> Stalled | None:
        """An event that describes how the engine is stuck, or None if it is making progress.

        An engine that keeps preempting a request does compute tokens. But a step that makes
        progress computes at least one new token, which bounds the steps between two outputs.
        """
        if self._steps_without_work >= _STEPS_WITHOUT_WORK:
            return Stalled(steps=self._steps_without_work)
        if self._steps_without_output > self._tokens_requested + _STEPS_WITHOUT_WORK:
            return Stalled(steps=self._steps_without_output, is_recomputing=True)
        return None

    def add(self, call: Call) -> None:
        request, adapters = call.request, self._adapters
        if (adapter := request.adapter) and not adapters.is_ready(adapter):
            while adapters.would_replace(adapter) and not (self.has_finished or self.stall):
                self.step()
            replaces = adapters.save(adapter)
            self._engine.load_adapter(adapters.as_loaded(adapter), replaces)
        self._calls[call.name], self._quiet_steps = call, 0
        self._tokens_requested += request.n * (request.prompt_len + call.max_tokens)
        call.announce(adapters.load_number(adapter))
        options = sampling_options(request.n, request.max_tokens, call.stop) | call.sampling
        options |= {"prompt_logprobs": 0} if request.prompt_logprobs else {}
        options |= {"skip_reading_prefix_cache": True} if request.skip_reading_prefix_cache else {}
        loaded = adapters.as_loaded(adapter) if adapter else None
        self._engine.add(
            call.name, call.inputs[0], options, call.transfer_params, loaded, request.priority
        )

    def step(self) -> None:
        busy, before = self._engine.is_busy(), progress.batches
        with delay_writers(self._client.poll):
            for output in (outputs := self._engine.step()):
                _record_output(output, self._calls[output.name], self._client)
            self._client.poll()
        emit(Stepped())
        self._quiet_steps = 0 if busy else self._quiet_steps + 1
        is_without_work = busy and progress.batches == before
        self._steps_without_work = self._steps_without_work + 1 if is_without_work else 0
        self._steps_without_output = self._steps_without_output + 1 if busy and not outputs else 0


def run_requests(
    engine: SteppedEngine, calls: list[Call], client: Client, adapters: Adapters
) -> bool:
    """Step the engine until all calls finish, adding and aborting each call at its given step.

    A call that replaces an adapter's weights first waits for all earlier calls, and the steps that
    this takes are not counted. Return False if the engine stalled with unfinished requests.
    """
    arrivals, aborts = defaultdict(list), defaultdict(list)
    for call in calls:
        arrivals[call.request.arrive_step].append(call)
        aborts[call.request.abort_step].append(call)
    stepper, step = _Stepper(engine, client, adapters), 0
    while arrivals or not stepper.has_finished:
        for call in arrivals.pop(step, []):
            stepper.add(call)
        for call in aborts.pop(step, []):
            if call.abort():
                engine.abort(call.name)
        stepper.step()
        step += 1
        if stall := stepper.stall:
            emit(stall)
            return False
    return True


def check_nothing_is_retained(engine: SteppedEngine, free_before: int, names: set[str]) -> None:
    """Step an idle engine until it holds nothing of finished requests, or else log what it holds.

    The connector keeps a request's blocks until its copy from the GPU has finished. The arguments
    are those of `SteppedEngine.retained`.
    """
    deadline = time.monotonic() + _SECONDS_TO_RELEASE
    while amounts := engine.retained(free_before, names):
        if time.monotonic() > deadline:
            return emit(Retained(amounts=amounts))
        engine.step()
        time.sleep(0.01)
