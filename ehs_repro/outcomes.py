"""The causes of a result and the kinds of finding, with one table of properties for each.

Code asks these tables, through the properties of `Result` and `Finding`, and does not list names.
"""

from typing import Literal, NamedTuple, get_args

Verdict = Literal["pass", "fail", "skip", "error"]

Cause = Literal[
    "vllm",
    "not-applicable",  # The release lacks the feature, or refuses it by design.
    "bad-input",
    "harness",
    "no-evidence",  # A condition did not arise, or an observer saw nothing.
    "virtual-gpu",
    "reference",  # The model cannot be built, or does not run right even without extraction.
    "no-config",
    "patch",
    "machine",
]
"""Why a result is not a pass."""


class CauseTraits(NamedTuple):
    verdict: Verdict = "error"
    keeps_observations: bool = False
    """Whether the run got far enough for its requests and conditions to be worth reporting."""
    model_cannot_run: bool = False
    """Whether the model is beyond the harness, which a sweep over all models reports as a skip."""
    is_vllms_answer: bool = False
    """Whether vLLM itself failed or refused, as opposed to something around it."""

    @property
    def has_verdict(self) -> bool:
        return self.verdict in ("pass", "fail")


CAUSES: dict[Cause | None, CauseTraits] = {
    None: CauseTraits("pass", keeps_observations=True),
    "vllm": CauseTraits("fail", keeps_observations=True, is_vllms_answer=True),
    "not-applicable": CauseTraits("skip", is_vllms_answer=True),
    "bad-input": CauseTraits(is_vllms_answer=True),
    "harness": CauseTraits(),
    "no-evidence": CauseTraits(keeps_observations=True),
    "virtual-gpu": CauseTraits(model_cannot_run=True),
    "reference": CauseTraits(model_cannot_run=True),
    "no-config": CauseTraits(),
    "patch": CauseTraits(),
    "machine": CauseTraits(),
}

Kind = Literal[
    # What a wrong saved row holds.
    "zeros",
    "nan",
    "padding",
    "other-request",
    "shifted",
    "other-layer",
    "leftover",
    "wrong-context",
    "wrong-values",
    # The saved file as a whole.
    "missing-file",
    "missing-path",
    "missing-rows",
    "wrong-shape",
    "wrong-token-ids",
    "wrong-format",
    "stray-file",
    # What a client meets when it reads.
    "missing-lock",
    "lock-held",
    "unfinished-file",
    # Damage in the cache that reached no file.
    "cache-damage",
    # Generation and the engine.
    "wrong-tokens",
    "wrong-logits",
    "wrong-prompt-logprobs",
    "not-refused",
    "block-table-overflow",
    "bad-group",
    "stale-state",
    "stale-index",
    "stream-race",
    "exception",
    "crash",
    "hang",
    "leak",
    # A real drafter.
    "unstable-drafts",
    "wrong-drafter-input",
    "wrong-drafts",
]

Effect = Literal["corrupts-data", "leaves-debris", "kills-engine", "spoils-drafts"]


class KindTraits(NamedTuple):
    effect: Effect = "corrupts-data"
    kills_engine: bool = False
    """Whether the engine has stopped. A leak has that effect too, but only in the end."""
    is_misplaced: bool = False
    """Whether the row came from elsewhere. Which such kind it gets depends on what was nearby."""
    outlives_an_abort: bool = False
    """Whether it matters even in an aborted request, whose file no client waits for."""
    needs_control: bool = False
    """Whether a model that the harness built wrongly could cause it too."""

    @property
    def is_of_drafts(self) -> bool:
        return self.effect == "spoils-drafts"


_PLAIN, _MISPLACED = KindTraits(), KindTraits(is_misplaced=True)
_ORPHAN_FILE = KindTraits("leaves-debris")
_FATAL = KindTraits("kills-engine", kills_engine=True, needs_control=True)
_OF_DRAFTS = KindTraits("spoils-drafts", outlives_an_abort=True)
_OF_GENERATION = KindTraits(outlives_an_abort=True, needs_control=True)

KINDS: dict[Kind, KindTraits] = dict.fromkeys(get_args(Kind), _PLAIN)
KINDS |= {
    "padding": _MISPLACED,
    "other-request": _MISPLACED,
    "shifted": _MISPLACED,
    "leftover": _MISPLACED,
    "missing-path": _ORPHAN_FILE,
    "stray-file": _ORPHAN_FILE,
    "wrong-tokens": _OF_GENERATION,
    "wrong-logits": _OF_GENERATION,
    "wrong-prompt-logprobs": KindTraits(needs_control=True),
    "block-table-overflow": KindTraits(outlives_an_abort=True),
    "stream-race": KindTraits(outlives_an_abort=True),
    "exception": _FATAL,
    "crash": _FATAL,
    "hang": _FATAL,
    "leak": KindTraits("kills-engine"),
    "unstable-drafts": _OF_DRAFTS,
    "wrong-drafter-input": _OF_DRAFTS,
    "wrong-drafts": _OF_DRAFTS,
}
