"""The same vLLM as the reference for a round of drafts: one whole prompt, eager, on one rank."""

from typing import Any

from ...cases import Case
from ...formats.events import Drafted
from ..compat import drafting, engine
from ..compat.requests import SteppedEngine, sampling_options
from ..observers.drafts import DraftObserver
from .vllm_model import in_vllm, of_the_model


class DrafterAlone:
    """It is built when first asked, so that a drafter that cannot start fails in the case."""

    def __init__(self, case: Case, arguments: dict[str, Any]) -> None:
        assert case.drafts
        self._drafts, self._arguments = case.drafts, arguments | of_the_model(case)
        self._room = case.drafts.tokens + 2  # vLLM does not draft for a request that is ending.
        roomier = case.engine | {"max_model_len": case.max_model_len + self._room}
        self._case = case.changed(engine=roomier)
        self._rounds: list[Drafted] = []
        self._engine: SteppedEngine | None = None
        self._asked = 0

    def _build(self) -> SteppedEngine:
        engine.choose_runner(self._case)
        drafting.when_drafter_is_loaded(
            lambda proposer: DraftObserver(proposer, self._drafts, self._rounds.append)
        )
        return SteppedEngine(engine.build_alone(self._case, self._arguments).llm_engine, False)

    def round_after(self, tokens: list[int]) -> Drafted | None:
        """None if it generates another last token, as it may in a tie."""
        with in_vllm():
            stepped = self._engine = self._engine or self._build()
            self._rounds.clear()
            self._asked += 1
            name, options = f"alone{self._asked}", sampling_options(1, self._room, None)
            stepped.add(name, {"prompt_token_ids": tokens[:-1]}, options, {})
            (output,) = stepped.step()
            stepped.abort(name)
        return self._rounds[0] if output.completions[0].tokens == tokens[-1:] else None
