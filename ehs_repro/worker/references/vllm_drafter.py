"""Computes the expected drafts with a second engine of the vLLM under test.

That engine runs one unchunked prompt at a time, in eager mode, on one rank.
"""

from typing import Any

from ...cases import Case
from ...formats.events import Drafted
from ..compat import drafting, engine
from ..compat.requests import SteppedEngine, sampling_options
from ..observers.drafts import DraftObserver
from .vllm_model import as_reference_failure, model_settings


class DrafterReference:
    """Computes what the drafter proposes for a sequence that is the only one in its batch.

    The engine is built on first use. A drafter that cannot start therefore fails first in the
    engine under test, where the failure is reported as a finding.
    """

    def __init__(self, case: Case, arguments: dict[str, Any]) -> None:
        assert case.drafts
        self._drafts, self._arguments = case.drafts, arguments | model_settings(case)
        # vLLM does not draft for a request that is about to finish, so leave room for more tokens.
        self._room = case.drafts.tokens + 2
        roomier = case.engine | {"max_model_len": case.max_model_len + self._room}
        self._case = case.changed(engine=roomier)
        self._drafting_steps: list[Drafted] = []
        self._engine: SteppedEngine | None = None
        self._request_count = 0

    def _build(self) -> SteppedEngine:
        engine.choose_runner(self._case)
        drafting.when_drafter_is_loaded(
            lambda proposer: DraftObserver(proposer, self._drafts, self._drafting_steps.append)
        )
        return SteppedEngine(engine.build_reference(self._case, self._arguments).llm_engine, False)

    def drafting_step_after(self, tokens: list[int]) -> Drafted | None:
        """Return the drafter's inputs, logits and drafts for the sequence `tokens`, run alone.

        The engine is given all but the last token, and must generate that token itself. If it picks
        another, as after a tie or because of the request's sampling settings, it runs again and is
        allowed only that token.
        """
        for restriction in ({}, {"allowed_token_ids": tokens[-1:]}):
            if self._generate_one_token(tokens[:-1], restriction) == tokens[-1:]:
                return self._drafting_steps[0]
        return None

    def _generate_one_token(self, prompt: list[int], options: dict[str, Any]) -> list[int]:
        with as_reference_failure():
            stepped = self._engine = self._engine or self._build()
            self._drafting_steps.clear()
            self._request_count += 1
            name = f"alone{self._request_count}"
            options = sampling_options(1, self._room, None) | options
            stepped.add(name, {"prompt_token_ids": prompt}, options, {})
            (output,) = stepped.step()
            stepped.abort(name)
        return output.completions[0].tokens
