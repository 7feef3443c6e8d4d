"""Hooks for watching a drafter and replacing its draft tokens, on model runner V1 or V2."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...virtual_gpu import around
from ..errors import CannotBuildError
from . import registry, storage


class VerifiedRequest(NamedTuple):
    """One request in the batch that the target model has just run, as the drafter sees it."""

    name: str
    row: int
    """The index of the request's first row in the batch."""
    start: int
    """The position of that row's token in the request's sequence."""
    rows: int
    """The number of rows that the request has in the batch."""
    sampled: int
    """The number of tokens sampled in this step, which is 0 in the middle of a prompt."""
    rejected: int
    """The number of drafts rejected in this step."""


Steer = Callable[[list[VerifiedRequest], Callable[[], list[list[int]]]], list[list[int]]]
"""A callback that takes the batch and a function that runs the drafter.

The callback returns, for each request, the drafts that vLLM should verify.
"""


def when_drafter_is_loaded(attach: Callable[["Proposer"], object]) -> None:
    """Call `attach` on each rank once its models are loaded, before any graph is captured."""
    from vllm.v1.worker import gpu_worker

    @around(gpu_worker.Worker, "load_model")
    def load(load_model: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        load_model(worker, *args, **kwargs)
        attach(Proposer(worker))


def _steered(steer: Steer, batch: list[VerifiedRequest], propose: Callable[[], Any]) -> Any:
    """Run one drafting step, and let the callback `steer` choose the draft tokens to use.

    `steer` receives the batch and a function that runs vLLM's `propose`. Its choice is returned as
    a tensor if `propose` returned one, and otherwise as lists.
    """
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
    """Gives the harness access to one rank's drafter, on model runner V1 or V2.

    `batch` numbers the worker's non-empty batches from 0, and holds the latest one's number.
    """

    def __init__(self, worker: Any) -> None:
        from vllm.distributed import get_tp_group

        self._runner = runner = worker.model_runner
        self._speculator: Any = getattr(runner, "speculator", None)
        holder = self._speculator or runner.drafter
        model: Any = getattr(holder, "model", None)
        self.model: Any = model.unwrap() if hasattr(model, "unwrap") else model
        """The drafter's module, or None for a drafter without weights, such as ngram."""
        self.name = type(self.model or holder).__name__
        multi_module = getattr(worker.vllm_config.speculative_config, "use_multi_module_mtp", None)
        self.has_module_per_draft = bool(multi_module and multi_module())
        """Whether each draft of a step comes from another MTP module."""
        self.is_first_rank = get_tp_group().rank_in_group == 0
        self.batch, self._is_real = -1, False

        @around(worker, "execute_model")
        def count(execute: Any, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
            self.batch += scheduled.total_num_scheduled_tokens > 0
            # Runner V2's warm-up bypasses the worker, so only real batches get here.
            self._is_real = True
            return execute(scheduled, *args, **kwargs)

    def require_class(self, architecture: str) -> None:
        """Raise CannotBuildError if vLLM loaded another class than that of this architecture."""
        if registry.has(architecture) and type(self.model) is not registry.model_class(
            architecture
        ):
            raise CannotBuildError(
                f"vLLM loaded {self.name} from the config that ehs-repro made for {architecture}"
            )

    def slots(self) -> Tensor | None:
        """Return the slot mapping of the drafter's first attention layer.

        Call this during the drafter's forward pass.
        """
        from vllm.forward_context import get_forward_context

        by_layer = get_forward_context().slot_mapping or {}
        names = (getattr(module, "layer_name", None) for module in self.model.modules())
        return next((by_layer[name] for name in names if name in by_layer), None)

    def heads(self) -> list[Any]:
        """Return the drafter's LogitsProcessor modules, which take an LM head and its input."""
        return [each for each in self.model.modules() if type(each).__name__ == "LogitsProcessor"]

    def when_a_draft_is_sampled(self, note: Callable[[Tensor], None]) -> None:
        """Call `note` with the logits of each of DSpark's drafts, as [requests, target vocabulary].

        DSpark's model returns only parts of those logits. The speculator adds them up. Nothing is
        noted with batch-sharded sampling, in which a rank has the logits of only some requests.
        """
        if getattr(self._speculator, "_sharded_sequential_comm", None):
            return

        @around(self._speculator, "_sample_logits")
        def sample(run: Any, logits: Tensor, *args: Any) -> Tensor:
            *_, bias = args if len(args) > 3 else [None]
            summed = logits if bias is None else logits + bias
            ids = torch.arange(logits.shape[1], device=logits.device)
            mapped = summed.new_full((len(summed), self._speculator.vocab_size), -torch.inf)
            note(mapped.index_copy_(1, self.model.map_draft_to_target(ids), summed))
            return run(logits, *args)

    def around_drafting_step(self, steer: Steer) -> None:
        """Let `steer` choose the draft tokens of every step, except in warm-up and dummy runs.

        `steer` receives the batch and a function that runs the drafter, and returns each request's
        draft tokens.
        """
        if self._speculator:
            owner, name, batch_of = self._speculator, "propose", self._batch_of_v2
        else:
            owner, name, batch_of = self._runner, "propose_draft_token_ids", self._batch_of_v1
        original = getattr(type(owner), name)
        # Unwrap any `around` wrappers that patches have added.
        while hasattr(original, "original"):
            original = original.original
        signature = inspect.signature(original)

        @around(owner, name)
        def watched(propose: Any, *args: Any, **kwargs: Any) -> Any:
            given = signature.bind(owner, *args, **kwargs).arguments
            if not self._is_real or given.get("dummy_run"):
                return propose(*args, **kwargs)
            return _steered(steer, batch_of(given), lambda: propose(*args, **kwargs))

    def _batch_of_v2(self, given: dict[str, Any]) -> list[VerifiedRequest]:
        batch = given["input_batch"]
        starts, positions = batch.query_start_loc.tolist(), batch.positions.tolist()
        sampled, rejected = given["num_sampled"].tolist(), given["num_rejected"].tolist()
        return [
            VerifiedRequest(
                storage.sequence_name(id_),
                starts[at],
                positions[starts[at]],
                starts[at + 1] - starts[at],
                sampled[at],
                rejected[at],
            )
            for at, id_ in enumerate(batch.req_ids)
        ]

    def _batch_of_v1(self, given: dict[str, Any]) -> list[VerifiedRequest]:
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
            batch.append(VerifiedRequest(name, row, positions[row], rows, sampled, rejected))
            row += rows
        return batch
