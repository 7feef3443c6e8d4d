"""Where a real drafter is watched, on either model runner."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...virtual_gpu import around
from . import storage


class Verified(NamedTuple):
    """One request in the target's batch, as the drafter finds it."""

    name: str
    row: int
    start: int
    """Its first row in the batch, and the position of that row."""
    rows: int
    sampled: int
    """0 in the middle of a prompt."""
    rejected: int


Steer = Callable[[list[Verified], Callable[[], list[list[int]]]], list[list[int]]]
"""It gets the batch and a call that drafts, and gives the drafts that are to be verified."""


def when_drafter_is_loaded(attach: Callable[["Proposer"], object]) -> None:
    """That is before any graph is captured."""
    from vllm.v1.worker import gpu_worker

    @around(gpu_worker.Worker, "load_model")
    def load(load_model: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        load_model(worker, *args, **kwargs)
        attach(Proposer(worker))


def _steered(steer: Steer, batch: list[Verified], propose: Callable[[], Any]) -> Any:
    """In the type that vLLM's drafter gave."""
    own = None

    def draft() -> list[list[int]]:
        nonlocal own
        own = propose()
        return own.tolist() if isinstance(own, Tensor) else own

    chosen = steer(batch, draft)
    if not isinstance(own, Tensor):
        return chosen
    return torch.tensor(chosen, dtype=own.dtype).to(own.device)


class Proposer:
    """One rank's drafter, as an observer may see it."""

    def __init__(self, worker: Any) -> None:
        from vllm.distributed import get_tp_group

        self._runner = runner = worker.model_runner
        self._speculator = getattr(runner, "speculator", None)
        holder = self._speculator or runner.drafter
        model: Any = getattr(holder, "model", None)
        self.model: Any = model.unwrap() if hasattr(model, "unwrap") else model
        """None for one that has no weights."""
        self.name = type(self.model or holder).__name__
        self.is_first_rank = get_tp_group().rank_in_group == 0
        self.batch, self._is_real = -1, False

        @around(worker, "execute_model")
        def count(execute: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            self.batch += scheduled.total_num_scheduled_tokens > 0
            self._is_real = True  # Runner V2 warms up past the worker.
            return execute(scheduled, *args, **kwargs)

    def slots(self) -> Tensor | None:
        """Within a pass of the drafter: where its first attention layer writes each row."""
        from vllm.forward_context import get_forward_context

        by_layer = get_forward_context().slot_mapping or {}
        names = (getattr(module, "layer_name", None) for module in self.model.modules())
        return next((by_layer[name] for name in names if name in by_layer), None)

    def heads(self) -> list[Any]:
        """The modules that are called with a head and the states that it is to read."""
        return [each for each in self.model.modules() if type(each).__name__ == "LogitsProcessor"]

    def around_round(self, steer: Steer) -> None:
        if self._speculator:
            owner, name, batch_of = self._speculator, "propose", self._batch_of_v2
        else:
            owner, name, batch_of = self._runner, "propose_draft_token_ids", self._batch_of_v1
        original = getattr(type(owner), name)
        while hasattr(original, "original"):  # A patch has put something `around` it.
            original = original.original
        signature = inspect.signature(original)

        @around(owner, name)
        def watched(propose: Any, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(owner, *args, **kwargs).arguments
            if not self._is_real or given.get("dummy_run"):
                return propose(*args, **kwargs)
            return _steered(steer, batch_of(given), lambda: propose(*args, **kwargs))

    def _batch_of_v2(self, given: dict[str, Any]) -> list[Verified]:
        batch = given["input_batch"]
        starts, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        sampled, rejected = given["num_sampled"].tolist(), given["num_rejected"].tolist()
        return [
            Verified(
                storage.sequence_name(id_),
                starts[at],
                positions[starts[at]],
                starts[at + 1] - starts[at],
                sampled[at],
                rejected[at],
            )
            for at, id_ in enumerate(batch.req_ids)
        ]

    def _batch_of_v1(self, given: dict[str, Any]) -> list[Verified]:
        runner, scheduled, tokens = (
            self._runner,
            given["scheduler_output"],
            given["sampled_token_ids"],
        )
        tokens = tokens.tolist() if isinstance(tokens, Tensor) else tokens
        positions = getattr(runner.positions, "gpu", runner.positions).tolist()
        batch, row = [], 0
        for at, id_ in enumerate(runner.input_batch.req_ids):
            is_prompt = runner.discard_request_mask.np[at]
            sampled = 0 if is_prompt else sum(token >= 0 for token in tokens[at])
            drafts = len(scheduled.scheduled_spec_decode_tokens.get(id_, ()))
            rows, rejected = (
                scheduled.num_scheduled_tokens[id_],
                drafts + 1 - sampled if drafts else 0,
            )
            name = storage.sequence_name(id_)
            batch.append(Verified(name, row, positions[row], rows, sampled, rejected))
            row += rows
        return batch
