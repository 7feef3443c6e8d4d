"""The expected effect of sampling settings, and the checks on a request's keys."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.cases import Case, Sampling
from ehs_repro.worker.models.sampling import SamplingRules

TOKENS = st.lists(st.integers(1, 5), min_size=1, max_size=6)
LOGITS = torch.randn(32, generator=torch.Generator().manual_seed(0))


@pytest.mark.full
@given(TOKENS, TOKENS, st.floats(0.5, 2), st.lists(st.integers(1, 5), min_size=1, max_size=2))
def test_repetition_penalty_and_bad_words_agree_with_transformers(prompt, output, penalty, banned):
    from transformers import NoBadWordsLogitsProcessor, RepetitionPenaltyLogitsProcessor

    rules = SamplingRules(Sampling(repetition_penalty=penalty), 8, tuple(banned))
    expected = RepetitionPenaltyLogitsProcessor(penalty)(
        torch.tensor([prompt + output]), LOGITS[None]
    )
    # vLLM matches a bad word against the output alone. Transformers needs a token before it.
    expected = NoBadWordsLogitsProcessor([banned])(torch.tensor([[0, *output]]), expected)
    torch.testing.assert_close(rules.applied_to(LOGITS, prompt, output), expected[0])


def test_presence_and_frequency_penalties_count_only_the_output():
    rules = SamplingRules(Sampling(presence_penalty=1, frequency_penalty=0.5), 8)
    change = rules.applied_to(LOGITS, [1, 2], [2, 3, 3]) - LOGITS
    assert change[:5].tolist() == pytest.approx([0, 0, -1.5, -2, 0])


def test_a_stop_token_is_banned_until_the_minimum_length():
    rules = SamplingRules(Sampling(min_tokens=2), 8, stop_token=7)
    is_banned = [rules.applied_to(LOGITS, [1], [1] * count)[7].isinf() for count in range(4)]
    assert is_banned == [True, True, False, False]


ARCHITECTURE = {"model": "LlamaForCausalLM"}
EMBEDDED = {"prompt_embeds": True}


@pytest.mark.parametrize(
    ("fields", "request_", "message"),
    [
        ({}, {"adapter": {"name": "a"}}, "adapter needs an architecture"),
        (ARCHITECTURE, {"adapter": {"name": "a", "folder": "../a"}}, "should match pattern"),
        (ARCHITECTURE, {"image_number": 1}, "image_number needs image"),
        (ARCHITECTURE, {"image_starts": [2]}, "image_starts needs image"),
        ({}, {"id_positions": [1]}, "id_positions needs prompt_embeds"),
        ({}, EMBEDDED | {"zero_ids": True}, "zero_ids needs id_positions"),
        ({}, EMBEDDED | {"id_positions": [8]}, "holds 8, but the prompt has 8 tokens"),
        ({"via": "server"}, EMBEDDED | {"id_positions": [1]}, "cannot be used with the server"),
        (ARCHITECTURE, {"sampling": {"bad_word": {"start": 2}}}, "needs 4 output tokens"),
        (
            ARCHITECTURE,
            {"sampling": {"structured_output": True, "stop_token_at": 0}},
            "cannot have both structured_output and stop_token_at",
        ),
    ],
)
def test_a_request_that_cannot_be_sent_is_refused(fields, request_, message):
    with pytest.raises(ValueError, match=message):
        Case(requests=[{"prompt_len": 8, "max_tokens": 3} | request_], **fields)
