"""Lists why a case can fail to pass (`Cause`) and what can be wrong in a run (`Kind`).

The tables CAUSES and KINDS give the properties of each. Other code should look up those properties,
usually through `Result` and `Finding`, instead of comparing with lists of names.
"""

from typing import Literal, NamedTuple, get_args

Verdict = Literal["pass", "fail", "skip", "error"]

Cause = Literal[
    "vllm",
    "not-applicable",  # The release does not support the feature, or refuses it by design.
    "bad-input",
    "harness",
    "no-evidence",  # An event that the case tests never occurred, or a hook in vLLM saw nothing.
    "virtual-gpu",
    "reference",  # The model cannot be built, or fails even without extraction.
    "no-config",  # Transformers has no config for the model.
    "patch",
    "machine",
]
"""Why a test case did not pass: a fault in vLLM, bad input, a limit of ehs-repro, and so on."""


class CauseTraits(NamedTuple):
    """The properties of one `Cause`, a reason why a case did not pass, such as its verdict."""

    verdict: Verdict = "error"
    keeps_observations: bool = False
    """Whether the run got far enough to report its requests and the events that occurred in it."""
    model_cannot_run: bool = False
    """Whether ehs-repro cannot run the model. When testing all models, that counts as a skip."""
    is_from_vllm: bool = False
    """Whether vLLM itself failed or refused, as opposed to the harness, a patch or the machine."""

    @property
    def has_verdict(self) -> bool:
        return self.verdict in ("pass", "fail")


CAUSES: dict[Cause | None, CauseTraits] = {
    None: CauseTraits("pass", keeps_observations=True),
    "vllm": CauseTraits("fail", keeps_observations=True, is_from_vllm=True),
    "not-applicable": CauseTraits("skip", is_from_vllm=True),
    "bad-input": CauseTraits(is_from_vllm=True),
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
    "forbidden-path",
    # Problems that a client encounters when it reads the file.
    "missing-lock",
    "lock-held",
    "unfinished-file",
    # Damage in the cache that reached no file.
    "cache-damage",
    # The prefix cache.
    "false-prefix-hit",
    "missed-prefix-hit",
    # Generation and the engine.
    "wrong-tokens",
    "wrong-stop",
    "wrong-logits",
    "wrong-prompt-logprobs",
    "not-refused",
    "block-table-overflow",
    "bad-schedule",
    "bad-metadata",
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
"""What a finding says is wrong. docs/results.md gives the meaning of each kind."""

Effect = Literal["corrupts-data", "leaves-debris", "kills-engine", "spoils-drafts", "wastes-time"]
"""The harm that a fault does to someone who runs vLLM.

"leaves-debris" means a saved file whose path no client receives, "spoils-drafts" means worse draft
tokens, and "wastes-time" means correct output that was computed again without need.
"""


class KindTraits(NamedTuple):
    """The properties of one `Kind` of finding, such as "zeros" or "crash".

    They say what harm the fault does, and whether a rerun is needed before vLLM is blamed for it.
    """

    effect: Effect = "corrupts-data"
    kills_engine: bool = False
    """Whether the engine has already stopped. False for a leak, which stops it only eventually."""
    is_misplaced: bool = False
    """Whether the saved row holds another position's, another request's or a padding row's data.

    One bug can produce any of those three, depending on what was stored nearby.
    """
    matters_after_abort: bool = False
    """Whether the finding matters even in an aborted request, whose file no client reads."""
    needs_control: bool = False
    """Whether to rerun without extraction or the drafter before blaming vLLM for the finding.

    A model that ehs-repro built wrongly could cause the same finding, and would fail that rerun
    too.
    """

    @property
    def affects_drafts(self) -> bool:
        return self.effect == "spoils-drafts"


_PLAIN, _MISPLACED = KindTraits(), KindTraits(is_misplaced=True)
_ORPHAN_FILE = KindTraits("leaves-debris")
_FATAL = KindTraits("kills-engine", kills_engine=True, needs_control=True)
_DRAFT_FAULT = KindTraits("spoils-drafts", matters_after_abort=True)
_GENERATION_FAULT = KindTraits(matters_after_abort=True, needs_control=True)

KINDS: dict[Kind, KindTraits] = dict.fromkeys(get_args(Kind), _PLAIN)
KINDS |= {
    "padding": _MISPLACED,
    "other-request": _MISPLACED,
    "shifted": _MISPLACED,
    "leftover": _MISPLACED,
    "missing-path": _ORPHAN_FILE,
    "stray-file": _ORPHAN_FILE,
    "false-prefix-hit": KindTraits(matters_after_abort=True),
    "missed-prefix-hit": KindTraits("wastes-time", matters_after_abort=True),
    "wrong-tokens": _GENERATION_FAULT,
    "wrong-logits": _GENERATION_FAULT,
    "wrong-prompt-logprobs": KindTraits(needs_control=True),
    "block-table-overflow": KindTraits(matters_after_abort=True),
    "stream-race": KindTraits(matters_after_abort=True),
    "exception": _FATAL,
    "crash": _FATAL,
    "hang": _FATAL,
    "leak": KindTraits("kills-engine"),
    "unstable-drafts": _DRAFT_FAULT,
    "wrong-drafter-input": _DRAFT_FAULT,
    "wrong-drafts": _DRAFT_FAULT,
}
