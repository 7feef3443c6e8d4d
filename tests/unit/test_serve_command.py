"""How `check` reads a pasted command, and what it plans for the parsed arguments."""

import json

import pytest

from ehs_repro.check import changes, layers
from ehs_repro.check.command_line import (
    CommandLine,
    serve_arguments_in,
    split_pasted,
    split_variables,
)
from ehs_repro.check.connectors import plan_connectors
from ehs_repro.check.model import find_model, with_overrides
from ehs_repro.check.scale import plan_for
from ehs_repro.errors import InputError

ARGUMENTS = ["org/model", "-tp", "2"]


def read(words):
    variables, rest = split_variables(split_pasted(words))
    return variables, serve_arguments_in(rest)


@pytest.mark.parametrize(
    "words",
    [
        ARGUMENTS,
        ["vllm", "serve", *ARGUMENTS],
        ["uv", "run", ".venv/bin/vllm", "serve", *ARGUMENTS],
        ["python3", "-m", "vllm.entrypoints.cli.main", "serve", *ARGUMENTS],
        ["python", "-m", "vllm.entrypoints.openai.api_server", *ARGUMENTS],
        ["$ vllm serve org/model \\\n    -tp 2  # two GPUs\n"],
        ["vllm serve org/model \\\r\n    -tp 2\r\n"],
        ["vllm", "serve", "org/model", " -tp", "2"],
        ["vllm", "serve", "org/model", "\\", "-tp", "2"],
    ],
)
def test_each_way_to_write_the_command_gives_the_same_arguments(words):
    assert read(words) == ({}, ARGUMENTS)


def test_variables_before_the_command_are_kept_and_printed_again():
    variables, arguments = read(["export A=1\nB='x y' \\\n vllm serve m --lora-modules c=d"])
    assert (variables, arguments) == ({"A": "1", "B": "x y"}, ["m", "--lora-modules", "c=d"])
    assert read([CommandLine(arguments, variables).as_text([])]) == (variables, arguments)


def test_a_folder_named_vllm_is_a_model():
    assert read(["models/vllm", "-tp", "2"])[1] == ["models/vllm", "-tp", "2"]


def test_an_unclosed_quote_is_refused():
    with pytest.raises(InputError, match="No closing quotation"):
        read(["vllm serve m --speculative-config '{"])


@pytest.fixture
def model(write):
    config = {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 36, "rope_scaling": None}
    return str(write("model/config.json", json.dumps(config)).parent)


@pytest.mark.parametrize(
    ("before", "after", "ids"),
    [
        ([], ["--target-layer-ids", "2", "18", "33"], [2, 18, 33, 36]),
        ([], ["--target-layer-ids", "2", "18", "--no-include-last-layer"], [2, 18]),
        (["python", "scripts/launch_vllm.py"], [], [2, 18, 33, 36]),
        ([], [], [2, 18, 33, 36]),
    ],
)
def test_the_speculators_launcher_is_expanded(model, before, after, ids):
    arguments = read([*before, model, *after, "--", "--port", "8000"])[1]
    draft = json.loads(arguments[2])["draft_model_config"]
    assert draft["hf_config"]["eagle_aux_hidden_state_layer_ids"] == ids
    assert json.loads(arguments[4])["kv_connector"] == "ExampleHiddenStatesConnector"
    assert (arguments[0], arguments[5:]) == (model, ["--port", "8000"])


def test_overrides_change_a_copy_of_the_config(model, tmp_path):
    original = find_model({"model": model})
    overrides = {"num_hidden_layers": 8, "rope_parameters": {"rope_type": "linear"}}
    changed = with_overrides(original, overrides, tmp_path)
    assert (changed.depth, find_model({"model": model}).depth) == (8, 36)
    assert "rope_scaling" not in json.loads(changed.config.read_text())


def test_variables_that_leave_loopback_or_hide_devices_are_not_passed_on():
    pasted = {"VLLM_HOST_IP": "192.0.2.1", "CUDA_VISIBLE_DEVICES": "7", "VLLM_USE_DEEP_GEMM": "0"}
    variables = changes.sort_variables(pasted | {"VLLM_USE_RUST_FRONTEND": "1"})
    assert variables.passed == {"VLLM_USE_DEEP_GEMM": "0"}
    assert (len(variables.changes), len(variables.not_run)) == (3, 1)


def test_what_cannot_run_is_named():
    sizes = {f"{kind}_parallel_size": 4 for kind in ("tensor", "data", "pipeline")}
    assert plan_for(sizes).not_run == ["data parallelism (--data-parallel-size 4)"]
    unable = changes.cannot_run({"decode_context_parallel_size": 2, "enable_eplb": False})
    assert [*unable.values()] == ["decode context parallelism (--decode-context-parallel-size 2)"]


def several(*names):
    inner = [{"kv_connector": name} for name in names]
    return {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": inner}}


def test_a_multiconnector_runs_only_if_all_its_connectors_can():
    extraction = "ExampleHiddenStatesConnector"
    offloading = plan_connectors(several(extraction, "SimpleCPUOffloadConnector"), None)
    assert (offloading.added.name, offloading.untestable) == ("SimpleCPUOffloadConnector", None)
    assert "NixlConnector" in plan_connectors(several(extraction, "NixlConnector"), None).untestable


def test_a_trainers_connector_gets_its_reader_and_not_the_users_folder():
    transfer = {
        "kv_connector": "FP8HiddenStatesConnector",
        "kv_connector_module_path": "hs_connectors.fp8_hidden_states_connector",
        "kv_connector_extra_config": {"shared_storage_path": "data", "num_writer_threads": 2},
    }
    saving = plan_connectors(transfer, None).saving
    assert saving.reader.endswith("read_speculators_fp8")
    assert saving.extra_config == {"num_writer_threads": 2}


def test_an_id_just_below_the_final_state_gets_a_warning():
    assert "[3, 31, 59, 61]" in layers.off_by_one_warning([2, 30, 58, 60], 61)
    assert [layers.off_by_one_warning(ids, 61) for ids in ([2, 60, 61], [2, 58])] == [None, None]
