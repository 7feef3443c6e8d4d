"""Testing connectors: a user's own, those of the trainers, and those in vLLM's registry."""

import ast
import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from uv import find_uv_bin

from ehs_repro.catalog.loading import load_case
from ehs_repro.errors import InputError
from ehs_repro.formats.protocol import Connector
from ehs_repro.options import RunOptions
from ehs_repro.session.connectors import TRAINERS, chosen_connectors
from ehs_repro.worker import blame
from ehs_repro.worker.blame import plugins

from .helpers import COMMAND, REQUEST, ROOT, SCRIPTS, assert_refused

IN_A_PRIVATE_NETWORK = """
import os, sys
from ehs_repro.worker.process import private_network
private_network.enter()
os.execv(sys.argv[1], sys.argv[1:])
"""
COPY_THREAD_FAILS = """
from vllm.v1.simple_kv_offload import copy_backend
copy_backend.copy_blocks = lambda *arguments: 1 / 0
"""


def connector(name):
    reader = "my_connectors:read_hidden_states"
    return Connector(module="my_connectors", name=name, reader=reader, import_paths=[str(SCRIPTS)])


def installed(folder, *packages):
    """Install packages outside this environment, where vLLM would notice them in every test."""
    install = ["pip", "install", "--python", sys.executable, "--no-deps", "--target", folder]
    subprocess.run([find_uv_bin(), *install, *packages], check=True)
    return str(folder)


@pytest.fixture(scope="module")
def hs_connectors(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("speculators"), "hs-connectors==0.9.0")


@pytest.fixture(scope="module")
def mooncake(tmp_path_factory):
    """The folder of an installed Mooncake, which also needs the system's libibverbs."""
    package = "mooncake-transfer-engine-non-cuda==0.3.13.post1"
    return installed(tmp_path_factory.mktemp("mooncake"), package)


def trainer(name, *folders):
    return TRAINERS[name].changed(import_paths=list(folders))


def with_connector(write, case, name):
    """Write a copy of a shipped case that runs the connector `name` instead of its own."""
    text = (ROOT / "cases" / f"{case}.toml").read_text()
    return write("other.toml", text.replace("SimpleCPUOffloadConnector", name))


def test_correct_third_party_connector_passes(newest):
    assert newest.run("late-arrival", connector=connector("Pickling")).verdict == "pass"


def test_faulty_third_party_connector_fails(newest):
    result = newest.run("late-arrival", connector=connector("Rolling"))
    assert "rows 1-19: " in result.findings[1].message
    assert "its own positions 0-18, shifted by +1" in result.findings[1].message


def test_missing_connector_class_is_bad_input(newest):
    assert newest.run("eager", connector=connector("Missing")).cause == "bad-input"


def test_an_exception_in_a_connector_is_located_at_its_own_line(newest):
    (finding,) = newest.run("eager", connector=connector("Outdated")).findings
    file, line = finding.source.split(":")
    assert "renamed_long_ago" in (SCRIPTS / file).read_text().splitlines()[int(line) - 1]


@pytest.mark.engine
def test_hunt_accepts_a_third_party_connector(warm_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(SCRIPTS)
    options = ("--connector", "my_connectors:Rolling", "--workloads", 1, "--out", tmp_path)
    finished = warm_cli("hunt", *options)
    assert finished.returncode == 1
    assert "--connector my_connectors:Rolling" in finished.stdout


@pytest.mark.engine
def test_one_of_vllms_connectors_runs_beside_the_extraction_connector(warm_cli):
    finished = warm_cli("case", "eager", "--connector", "MultiConnector", "--json", "-")
    assert (finished.returncode, '"multi-connector"' in finished.stdout) == (0, True)
    misspelled = warm_cli("case", "eager", "--connector", "OfloadingConnector")
    assert_refused(misspelled, "no connector named 'OfloadingConnector'", "OffloadingConnector")
    refused = warm_cli("case", "eager", "--connector", "OffloadingConnector")
    assert_refused(refused, "KV cache layout mismatch")


def test_a_setting_that_the_offloading_connector_rejects_is_bad_input(newest, write):
    table = 'layers = []\n[connector]\nname = "OffloadingConnector"\nconfig = { cpu_byts = 1 }\n'
    result = newest.run(write("typo.toml", table + REQUEST))
    assert (result.cause, "cpu_byts" in result.reason) == ("bad-input", True)


def test_an_exception_in_a_loaded_plugin_is_located_at_its_own_line(write, tmp_path, monkeypatch):
    file = write("site-packages/a_plugin/models.py", "")
    write("site-packages/a_plugin/__init__.py", "")
    entry = "[vllm.general_plugins]\nmine = a_plugin.models:register\n"
    write("site-packages/a_plugin-1.dist-info/entry_points.txt", entry)
    write("site-packages/a_plugin-1.dist-info/METADATA", "Name: a-plugin\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    monkeypatch.setenv("VLLM_PLUGINS", "mine")
    assert blame.place(str(file), 1) == "models.py:1"
    plugins.mark_as_under_test(None)
    assert blame.place(str(file), 2) == "a_plugin/models.py:2"
    assert blame.is_under_test(str(file))


def test_restored_hidden_states_pass_and_repeat_exactly(newest):
    first, second = (newest.run("offload-extraction") for _ in range(2))
    assert (first.verdict, "offload-restored" in first.edges) == ("pass", True)
    assert (first.steps, first.cache) == (second.steps, second.cache)


def test_a_case_in_which_nothing_is_restored_has_no_verdict(newest, write):
    text = (ROOT / "cases/offload-extraction.toml").read_text()
    roomy = write("roomy.toml", text.replace("override = 5", "override = 20"))
    assert "needs offload-restored" in newest.run(roomy).reason


def test_a_store_that_reads_out_of_stream_order_is_a_race(newest):
    result = newest.run("offload-store-race", SCRIPTS / "early_source_read.py")
    assert {finding.kind for finding in result.findings} == {"stream-race"}


def test_an_exception_in_the_copy_thread_is_not_reported_as_a_hang(newest, write):
    result = newest.run("offload-extraction", write("fault.py", COPY_THREAD_FAILS))
    assert (result.cause, "ZeroDivisionError" in result.reason) == ("patch", True)


def test_speculators_fp8_connector_passes_within_its_rounding(newest, hs_connectors):
    fp8 = trainer("speculators-fp8", hs_connectors)
    result = newest.run("late-arrival", connector=fp8)
    assert (result.verdict, 0 < result.relative_diff < result.tolerance) == ("pass", True)
    assert newest.run("late-arrival", "shift-rows", connector=fp8).verdict == "fail"
    assert "only one completion" in newest.run("two-completions", connector=fp8).reason


@pytest.mark.sweep
def test_speculators_mooncake_connector_runs_on_a_real_store(newest, hs_connectors, mooncake):
    options = {"connector": trainer("speculators-mooncake", hs_connectors, mooncake)}
    (crash,) = newest.run("eager", **options).findings
    assert crash.source == "hs_connectors/mooncake_hidden_states_connector.py:94"
    result = newest.run("race-reused-block", "restore-group-spec", **options)
    assert result.verdict == "pass", result.reason
    assert any("RDMA" in each for each in result.not_exercised)
    shifted = newest.run("late-arrival", "restore-group-spec", "shift-rows", **options)
    assert "shifted" in {finding.kind for finding in shifted.findings}


@pytest.mark.sweep
def test_a_missing_mooncake_is_bad_input(newest, hs_connectors):
    result = newest.run("eager", connector=trainer("speculators-mooncake", hs_connectors))
    assert (result.cause, "needs Mooncake" in result.reason) == ("bad-input", True)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("offload-store-race", "ExampleConnector"),
        ("offload-store-race", "OffloadingConnector"),
        ("offload-store-race", "MooncakeStoreConnector"),
        ("offload-extraction", "MooncakeStoreConnector"),
    ],
)
def test_other_connectors_restore_evicted_blocks(newest, write, mooncake, case, name):
    find_mooncake = write("path.py", f"import sys\nsys.path.append({mooncake!r})\n")
    result = newest.run(with_connector(write, case, name), find_mooncake)
    assert result.verdict == "pass", result.reason


@pytest.mark.sweep
def test_a_connector_that_loads_dummy_values_fails(newest, write):
    result = newest.run(with_connector(write, "offload-store-race", "DecodeBenchConnector"))
    assert "wrong-tokens" in {finding.kind for finding in result.findings}


@pytest.fixture(scope="module")
def nixl(tmp_path_factory):
    return installed(tmp_path_factory.mktemp("nixl"), "nixl==1.5.2", "nixl-cu13==1.5.2")


@pytest.mark.engine
@pytest.mark.sweep
@pytest.mark.parametrize(
    "name", ["NixlPullConnector", "NixlPushConnector", "MooncakeConnector", "MooncakePullConnector"]
)
def test_a_prompts_cache_reaches_a_second_engine_over_loopback(mooncake, nixl, name):
    variables = [f"PYTHONPATH={mooncake}:{nixl}", "UCX_TLS=tcp,self", "UCX_NET_DEVICES=lo"]
    variables.append("UCX_MODULES=^cuda,gdrcopy,gda,mlx5")  # These call the CUDA driver.
    command = [*COMMAND, "exec", *(f"--env={each}" for each in variables)]
    finished = subprocess.run(
        [sys.executable, "-c", IN_A_PRIVATE_NETWORK, *command, SCRIPTS / "prefill_decode.py", name],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr
    tokens = json.loads(re.search(r"TOKENS (.*)", finished.stdout)[1])
    assert tokens["received"] == tokens["original"] != tokens["other"]


@pytest.mark.sweep
def test_a_private_network_has_only_loopback():
    script = "import socket; print(*[name for _, name in socket.if_nameindex()])"
    command = [sys.executable, "-c", IN_A_PRIVATE_NETWORK, sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True).split() == ["lo"]


@pytest.mark.full
@pytest.mark.parametrize("layers", [1, 3])
def test_torchspecs_two_tensors_are_joined_by_layer(layers):
    import torch

    from ehs_repro.worker.run.drivers.trainer_readers import by_layer

    states = torch.arange(5.0 * layers * 4).view(5, layers, 4)
    inputs = states[:, : max(layers - 1, 1)].flatten(1)
    assert torch.equal(by_layer(inputs, states[:, -1], layers), states)


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainers_reader_is_chosen_by_short_name_or_by_class(name):
    known = TRAINERS[name]
    for text in (name, f"{known.module}:{known.name}"):
        assert chosen_connectors(RunOptions(connector=text))[0].changed(import_paths=[]) == known
    own, _ = chosen_connectors(RunOptions(connector=name, reader="mine:read"))
    assert (own.reader, own.uses_mooncake) == ("mine:read", False)


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"connector": "torchspek"}, "Did you mean"),
        ({"connector": "a:b:c"}, "package.module:name"),
        ({"connector": "OffloadingConnector", "reader": "a:b"}, "--reader does not apply"),
        ({"connector": "ExampleHiddenStatesConnector"}, "already runs"),
    ],
)
def test_a_bad_connector_option_is_refused(options, phrase):
    with pytest.raises(InputError, match=phrase):
        chosen_connectors(RunOptions(**options))


@pytest.mark.parametrize(
    ("table", "phrase"),
    [
        ('name = "MultiConnector"\nconfig = { connectors = [] }', "set by the harness"),
        ('name = "OffloadingConnector"\nconfig = { cpu_bytes_to_use = -1 }', "whole number"),
        ('name = "a.module:Class"', "connector.name"),
    ],
)
def test_a_bad_connector_table_is_refused(write, table, phrase):
    with pytest.raises(InputError, match=phrase):
        load_case(str(write("bad.toml", f"[connector]\n{table}\n{REQUEST}")))


def test_the_table_in_the_docs_lists_every_connector():
    factory = Path(find_spec("vllm").origin).parent / "distributed/kv_transfer/kv_connector"
    calls = ast.walk(ast.parse((factory / "factory.py").read_text()))
    registered = {
        call.args[0].value
        for call in calls
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "register_connector"
    }
    table = (
        (ROOT / "docs/connectors.md").read_text().split("## All connectors")[1].split("\n## ")[0]
    )
    assert {*re.findall(r"^\| `([\w-]+)` \|", table, re.MULTILINE)} == registered | {*TRAINERS}
