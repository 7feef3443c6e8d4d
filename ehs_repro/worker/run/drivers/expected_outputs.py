"""A case's requests, as the calls that a client makes and the sequences that it expects back."""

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
class Ticket:
    """One completion of one prompt."""

    index: int
    name: str
    prompt: list[int]
    completion: int = 0
    generated: int = 0
    finished: bool = False
    aborted: bool = False
    transfer_params: dict[str, Any] = field(default_factory=dict)
    path: Path | None = None
    """The one that its client was told."""

    def answer(self, tokens: list[int], logprobs: list[dict[int, float]], finished: bool) -> None:
        self.generated, self.finished = self.generated + len(tokens), finished
        emit(Answered(request=self.name, tokens=tokens, logprobs=logprobs, finished=finished))

    def reach(self, condition: Condition) -> None:
        emit(Reached(condition=condition, request=self.name))


@dataclass(eq=False)
class Call:
    request: Request
    tickets: list[Ticket] = field(default_factory=list)
    """In the order of the reply's choices."""
    inputs: list[dict[str, Any]] = field(default_factory=list)
    most_tokens: int = 1
    """What fits under the length limit. The server refuses more, where the engine stops short."""
    stop: str | None = None
    path: Path | None = None
    """The one that it asks for."""

    @property
    def name(self) -> str:
        return self.tickets[0].name

    @property
    def transfer_params(self) -> dict[str, Any]:
        asked: dict[str, Any] = {"hidden_states_path": str(self.path)} if self.path else {}
        return asked | (
            {"include_output_tokens": True} if self.request.include_output_tokens else {}
        )

    def announce(self) -> None:
        for each in self.tickets:
            emit(
                Added(
                    request=each.name,
                    index=each.index,
                    completion=each.completion,
                    prompt=each.prompt,
                )
            )

    def give_up(self) -> bool:
        """Whether any of it was still to come."""
        waiting = [ticket for ticket in self.tickets if not ticket.finished]
        for ticket in waiting:
            ticket.aborted = True
            emit(Aborted(request=ticket.name))
        return bool(waiting)


def calls_for(case: Case, model: Model, first_serial: int, storage: Path) -> list[Call]:
    calls: list[Call] = []
    prompts = model.prompts(case.requests, first_serial)
    for index, (request, prompt) in enumerate(zip(case.requests, prompts, strict=True)):
        name = f"r{first_serial + index}"
        if not request.with_previous:
            calls.append(Call(request))
        call = calls[-1]
        call.inputs.append(model.as_input(prompt, request))
        call.tickets += [
            Ticket(index, name + (f"c{n}" if n else ""), prompt, n) for n in range(request.n)
        ]
        call.most_tokens = min(request.max_tokens, case.max_model_len - len(prompt))
        if request.stop:
            right = model.continued(prompt, request.max_tokens, case.max_model_len)
            call.stop = word(stop_token(right[len(prompt) :]))
        if request.own_path:
            call.path = storage / f"{name}-chosen.safetensors"
    return calls
