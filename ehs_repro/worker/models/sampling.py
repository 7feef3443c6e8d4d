"""Turns a request's `sampling` table into vLLM's options, and applies them to expected logits.

The rules here are those that vLLM documents for `SamplingParams`. If a run breaks them, it is
repeated without the drafter, and vLLM is blamed only if that run follows them.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from ...cases import Sampling
from .tokenizer import text_of, word

_BIASED_TOKENS = range(1, 9)
_GRAMMAR_TOKENS = (range(10, 15), range(20, 25))
"""The tokens that the grammar of `structured_output` allows at even and at odd output positions."""


@dataclass(frozen=True)
class SamplingRules:
    """A request's sampling settings, with the tokens that it bans or stops at."""

    settings: Sampling
    max_tokens: int
    bad_word: tuple[int, ...] = ()
    stop_token: int | None = None
    """The token that ends the request, whether that lists it as a stop token or it is the EOS."""
    eos_token: int | None = None

    def as_options(self) -> dict[str, Any]:
        """Return the settings under the names that `SamplingParams` and the HTTP API share."""
        settings = self.settings
        same_names = {"min_tokens", "presence_penalty", "frequency_penalty", "repetition_penalty"}
        options = settings.model_dump(include=same_names, exclude_defaults=True)
        if self.bad_word:
            options["bad_words"] = [text_of(self.bad_word)]
        if settings.stop_token_at is not None:
            options["stop_token_ids"] = [self.stop_token]
        if settings.eos_token_at is not None:
            options["ignore_eos"] = False
        if settings.logit_bias:
            options["logit_bias"] = dict.fromkeys(_BIASED_TOKENS, settings.logit_bias)
        if allowed := self._allowed_tokens():
            options["allowed_token_ids"] = [*allowed]
        if settings.structured_output:
            # The grammar is longer than the output, so it never allows the end of the text.
            pair = "".join(f"({'|'.join(map(word, tokens))})" for tokens in _GRAMMAR_TOKENS)
            options["structured_outputs"] = {"regex": f"({pair}){{{self.max_tokens // 2 + 1}}}"}
        return options

    def _allowed_tokens(self) -> range:
        return range(1, 1 + (self.settings.allowed_tokens or 0))

    def applied_to(self, raw: torch.Tensor, prompt: list[int], output: list[int]) -> torch.Tensor:
        """Return the logits from which the token after `prompt` and `output` is picked."""
        settings, logits = self.settings, raw.float().clone()
        logits[[*_BIASED_TOKENS]] += settings.logit_bias
        seen, factor = [*{*prompt, *output}], settings.repetition_penalty
        logits[seen] *= torch.where(logits[seen] > 0, 1 / factor, factor)
        for token, count in Counter(output).items():
            logits[token] -= settings.presence_penalty + count * settings.frequency_penalty
        if self.bad_word:
            *start, last = self.bad_word
            if not start or output[-len(start) :] == start:
                logits[last] = -torch.inf
        if len(output) < settings.min_tokens:  # This bans the EOS token even under `ignore_eos`.
            logits[[t for t in (self.stop_token, self.eos_token) if t is not None]] = -torch.inf
        grammar = _GRAMMAR_TOKENS[len(output) % 2] if settings.structured_output else ()
        if allowed := [*(grammar or self._allowed_tokens())]:
            is_allowed = torch.isin(torch.arange(len(logits)), torch.tensor(allowed))
            logits[~is_allowed] = -torch.inf
        return logits
