"""Feeds requests to an engine, step by step, as a case scripts them."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from vllm import SamplingParams

from ...results import Finding
from ..judge.records import RequestRecord, Run

# A connector saves a step or two after a request ends, and frees its blocks after that.
_STEPS_TO_SAVE = 4
_STEPS_WITHOUT_OUTPUT = 200


def play(engine: Any, run: Run, after_step: Callable[[], bool]) -> None:
    """`after_step` says whether the step computed anything."""
    arrivals, aborts = defaultdict(list), defaultdict(list)
    for played in run.requests:
        arrivals[played.spec.arrive_step].append(played)
        if played.spec.abort_step is not None:
            aborts[played.spec.abort_step].append(played)
    quiet_steps = stalled_steps = 0
    while arrivals or quiet_steps < _STEPS_TO_SAVE:
        for played in arrivals.pop(run.step, []):
            _add(engine, played)
        for played in aborts.pop(run.step, []):
            _abort(engine, run, played)
        busy = engine.has_unfinished_requests()
        for output in engine.step():
            _collect(run, output)
        computed = after_step()
        run.step += 1
        quiet_steps = 0 if busy else quiet_steps + 1
        stalled_steps = stalled_steps + 1 if busy and not computed else 0
        if stalled_steps == _STEPS_WITHOUT_OUTPUT:
            message = f"Requests are waiting, but {stalled_steps} steps in a row computed nothing."
            run.findings.append(Finding(kind="hang", message=message, step=run.step))
            return


def _add(engine: Any, played: RequestRecord) -> None:
    options: dict[str, Any] = {"temperature": 0, "detokenize": False, "ignore_eos": True}
    if played.spec.include_output_tokens:
        options["extra_args"] = {"kv_transfer_params": {"include_output_tokens": True}}
    sampling = SamplingParams(max_tokens=played.spec.max_tokens, **options)
    engine.add_request(played.name, {"prompt_token_ids": list(played.prompt)}, sampling)


def _abort(engine: Any, run: Run, played: RequestRecord) -> None:
    if not played.finished:
        played.aborted = True
        run.reach("abort-running" if played.first_step >= 0 else "abort-queued", played)
        engine.abort_request([played.name])


def _collect(run: Run, output: Any) -> None:
    if played := run.find(output.request_id):
        played.output = list(output.outputs[0].token_ids)
        played.finished = output.finished
        played.transfer_params = getattr(output, "kv_transfer_params", None)
