"""Turns a case's requests into the calls that a client makes and the outputs that it expects."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ....cases import Case, Request
from ....formats.events import Aborted, Added, Answered, Reached
from ....results import Condition
from ...models.base import Model
from ...models.tokenizer import word
from ...models.tokens import stop_token
from ...process.event_log import emit


@dataclass(eq=False)
class ExpectedOutput:
    """One completion of one prompt, and what has been received for it so far.

    `index` is the request's index in the case, `completion` is the index among that request's `n`
    completions, and `generated` counts the tokens received.
    """

    index: int
    name: str
    prompt: list[int]
    completion: int = 0
    generated: int = 0
    finished: bool = False
    transfer_params: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    """The path of the saved file, as returned to the client."""

    def answer(
        self,
        tokens: list[int],
        logprobs: list[dict[int, float]],
        finish_reason: str | None,
        stop_reason: int | str | None,
    ) -> None:
        """Count the new `tokens`, note whether they are the last, and emit an `Answered` event."""
        self.generated, self.finished = self.generated + len(tokens), finish_reason is not None
        emit(
            Answered(
                request=self.name,
                tokens=tokens,
                logprobs=logprobs,
                finish_reason=finish_reason,
                stop_reason=stop_reason,
            )
        )

    def reach(self, condition: Condition) -> None:
        """Log that `condition`, such as ending on a stop string, occurred for this completion."""
        emit(Reached(condition=condition, request=self.name))


@dataclass(eq=False)
class Call:
    """One API call, which may carry several prompts and ask for several completions of each."""

    request: Request
    outputs: list[ExpectedOutput] = field(default_factory=list)
    """The expected outputs, in the order of the reply's choices."""
    inputs: list[dict[str, Any]] = field(default_factory=list)
    max_tokens: int = 1
    """`max_tokens`, capped to fit the model's length limit.

    The server rejects a larger value, whereas the offline engine just stops early.
    """
    stop: str | None = None
    sampling: dict[str, Any] = field(default_factory=dict)
    """vLLM's options for the request's `sampling` table."""
    stop_token: int | None = None
    path: Path | None = None
    """The path at which the call asks vLLM to save its hidden states, if it asks for one."""

    @property
    def name(self) -> str:
        return self.outputs[0].name

    @property
    def transfer_params(self) -> dict[str, Any]:
        asked: dict[str, Any] = {"hidden_states_path": str(self.path)} if self.path else {}
        return asked | (
            {"include_output_tokens": True} if self.request.include_output_tokens else {}
        )

    def announce(self, adapter_load: int) -> None:
        """Log that the call is being sent, as one Added event for each of its completions."""
        for each in self.outputs:
            emit(
                Added(
                    request=each.name,
                    index=each.index,
                    completion=each.completion,
                    prompt=each.prompt,
                    adapter_load=adapter_load,
                    stop_token=self.stop_token,
                )
            )

    def abort(self) -> bool:
        """Log an Aborted event for each unfinished output. Return True if there were any."""
        waiting = [expected for expected in self.outputs if not expected.finished]
        for expected in waiting:
            emit(Aborted(request=expected.name))
        return bool(waiting)


def calls_for(case: Case, model: Model, first_serial: int, storage: Path) -> list[Call]:
    """Return the API calls that send the case's requests.

    The requests are named r<N>, with N counting up from `first_serial`. A request with
    `with_previous` joins the previous request's call. A request with `own_path` asks vLLM to save
    its hidden states at a specific path in the folder `storage`. If the case checks invariants,
    that path is in a subfolder which the connector has to create.
    """
    calls: list[Call] = []
    own_folder = storage / "not-yet-created" if case.invariants else storage
    prompts = model.prompts(case.requests, first_serial)
    for index, (request, generated) in enumerate(zip(case.requests, prompts, strict=True)):
        name, prompt = f"r{first_serial + index}", request.tokens_of(generated)
        if not request.with_previous:
            calls.append(Call(request))
        call = calls[-1]
        salt = {"cache_salt": request.cache_salt} if request.cache_salt else {}
        call.inputs.append(model.as_input(generated, request) | salt)
        call.outputs += [
            ExpectedOutput(index, name + (f"c{n}" if n else ""), prompt, n)
            for n in range(request.n)
        ]
        call.max_tokens = request.output_length(case.max_model_len)
        if request.stop:
            right = model.prompt_with_output(prompt, request, case.max_model_len)
            call.stop = word(stop_token(right[len(prompt) :]))
        if request.sampling:
            rules = model.sampling_rules(prompt, request, case.max_model_len)
            call.sampling, call.stop_token = rules.as_options(), rules.stop_token
        if request.own_path or request.forbidden_path:
            call.path = own_folder / f"{name}-chosen.safetensors"
    return calls
