"""`ehs-repro layers`, which converts layer ids between the conventions of training tools."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.layer_ids import Convention, from_vllm, parse_ids, to_vllm

from .helpers import assert_refused, cli


@pytest.mark.parametrize(
    ("arguments", "printed"),
    [
        ("1,15,28 --from torchspec --to vllm", "[2, 16, 29, 32]"),
        ("32 2 16 --to speculators", "[2, 16, 32]"),
        ("2 32 --to vllm --without-final", "[2]"),
        ("[2,16] --to specforge", "[1, 15, 31]"),
        ("[2,16], --to vllm", "[2, 16, 32]"),
        ("1,15,31 --from torchspec --to specforge --without-final", "[1, 15, 31]"),
        ("1,15,28 --from modelopt-hf --to modelopt-vllm --without-final", "[2, 16, 29]"),
        ("31 --from SpecForge --to transformers", "[32]"),
    ],
)
def test_ids_are_converted_with_the_final_state_last(arguments, printed):
    assert cli("layers", "--num-layers", 32, *arguments.split()).stdout.strip() == printed


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ("33", "from 0 to 32"),
        ("32 --from torchspec", "from 0 to 31"),
        ("2,-1", "out of range"),
        ("2,2", "more than once"),
        ("0 --to torchspec", "no id for the embeddings"),
        ("[]", "no layer id"),
        ("two", "whole numbers"),
    ],
)
def test_a_bad_id_is_refused(arguments, phrase):
    assert_refused(cli("layers", "--num-layers", 32, *arguments.split()), phrase)


@given(st.sets(st.integers(1, 32)), st.sampled_from(Convention))
def test_conversion_round_trips(ids, convention):
    in_vllm = sorted(ids | {32})
    assert to_vllm(from_vllm(in_vllm, convention), convention, 32) == in_vllm


def test_table_shows_each_tools_option():
    lines = cli("layers", "2,16,29", "--num-layers", 32).stdout.splitlines()
    assert [line[22:] for line in lines[:5]] == [
        '"eagle_aux_hidden_state_layer_ids": [2, 16, 29, 32]',
        "--target-layer-ids 2 16 29",
        "--target-layer-ids 2 16 29",
        "inference.aux_hidden_states_layers: [1, 15, 28]",
        "model.aux_hidden_state_layer_ids: [1, 15, 28]",
    ]
    assert "exactly 3 ids" in cli("layers", "2,16", "--num-layers", 32).stdout


def test_pasted_list_may_contain_line_breaks():
    assert parse_ids(["[2, 5,\n 10],\n"]) == [2, 5, 10]


def test_last_layer_given_explicitly_stays_a_drafter_input():
    lines = cli("layers", "1,15,31", "--from", "torchspec", "--num-layers", 32).stdout.splitlines()
    assert [line[22:] for line in lines[3:7]] == [
        "inference.aux_hidden_states_layers: [1, 15, 31]",
        "model.aux_hidden_state_layer_ids: [1, 15, 31]",
        "--aux-layers 1,15,31",
        "cannot use the last layer's output as a drafter input",
    ]


@pytest.mark.parametrize(
    ("architecture", "phrase"),
    [
        ("Qwen3ForCausalLM", "Id 12 is the last layer's output before the final norm"),
        ("KimiK3ForConditionalGeneration", "Id 12 is not the input of the LM head"),
        ("UnheardOfForCausalLM", "is not recorded"),
    ],
)
def test_model_gives_the_depth_and_what_the_last_id_holds(write, architecture, phrase):
    text = f'{{"architectures": ["{architecture}"], "num_hidden_layers": 12}}'
    config = write("config.json", text)
    printed = cli("layers", "2,5", "--model", config).stdout
    assert "[2, 5, 12]" in printed
    assert phrase in printed
    assert_refused(cli("layers", "2", "--model", config, "--num-layers", 9), "has 12 layers")
