"""`ehs-repro canary` against real vLLM servers, with and without injected faults."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
from safetensors.torch import load, save_file

from ehs_repro.canary.reading import SavedFile
from ehs_repro.canary.storage import Storage
from ehs_repro.errors import InputError

from .corpora import save_plain
from .helpers import (
    OLD,
    SCRIPTS,
    assert_refused,
    audit,
    cli,
    read_until,
    start_cli,
    wait_for,
)
from .servers import free_port, save_scaled_down_model, serving

KEY = "the-key-of-this-server"
WITH_KEY = {"VLLM_API_KEY": KEY}
SMALL = ("--enforce-eager", "--max-model-len", 300, "--block-size", 16)
SMALL += ("--kv-cache-memory-bytes", 8 << 20, "--max-num-seqs", 16)
# For each fault: the scenario that catches it, and the expected kind of finding (None for any).
INJECTED_FAULTS = {
    "shift-rows": ("lengths", "shifted"),
    "nan-value": ("lengths", "nan"),
    "change-value": ("crowd", "wrong-values"),
    "half-twice": ("lengths", "wrong-values"),
    "float-ids": ("lengths", "wrong-format"),
    "float16-states": ("lengths", "wrong-format"),
    "extra-file": ("lengths", "stray-file"),
    "stale_last_column": ("changed-token", "leftover"),
    "rare_foreign_file": ("many-files", None),
    "early-unlock": ("lengths", "unfinished-file"),
    "remove-lock": ("lengths", "missing-lock"),
    "drop-draft-row": ("output-rows", None),
    "abort-reverses-blocks": ("disconnect", None),
}


def _patch_of(fault):
    return str(SCRIPTS / f"{fault}.py") if "_" in fault else fault


def canary(served, *options):
    """Run `canary`, and return the process, the JSON report and the results by scenario."""
    finished = cli("canary", served.url, *options, "--json", "-", env=WITH_KEY)
    assert finished.stdout, finished.stderr
    assert KEY not in finished.stdout + finished.stderr
    report = json.loads(finished.stdout)
    return finished, report, {each["case"]: each for each in report["results"]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A small Llama with scaled-down weights, so that adding 1 to a state exceeds the tolerance."""
    folder, *_ = save_scaled_down_model(
        "LlamaForCausalLM", tmp_path_factory.mktemp("llama") / "model"
    )
    weights = load((folder / "model.safetensors").read_bytes())
    small = {name: weights[name] / 16 for name in weights if re.search("embed|o_proj|down_", name)}
    save_file(weights | small, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def switchable_server(llama, tmp_path_factory):
    """A server with every fault injected, and the file whose content names the active fault."""
    folder = tmp_path_factory.mktemp("server")
    (switch := folder / "switch").touch()
    options = ("--patch", SCRIPTS / "switched_faults.py", "--env", f"FAULT_SWITCH={switch}")
    options += ("--env", f"FAULTS=skip-reused-slots {' '.join(map(_patch_of, INJECTED_FAULTS))}")
    flags = (*SMALL, "--dtype", "bfloat16", "--api-key", KEY, "--max-num-batched-tokens", 128)
    flags += ("--enable-prompt-embeds",)
    with serving(
        folder, [0, 2, 3, 4], llama, *flags, options=options, start_method="spawn"
    ) as served:
        yield served, switch


@pytest.fixture
def server(switchable_server):
    """The shared server, with all faults switched off."""
    served, switch = switchable_server
    switch.write_text("")
    yield served
    for file in served.states.iterdir():
        file.unlink()


@pytest.mark.engine
class TestOnOneServer:
    def test_healthy_server_passes_and_no_files_are_left(self, server, llama):
        (users_file := server.states / "cmpl-theirs-0.safetensors").write_text("theirs")
        finished, report, results = canary(server, "--weights", llama, "--layers", 0, 2, 3, 4)
        assert finished.returncode == 0, finished.stderr
        assert [name for name in results if results[name]["verdict"] != "pass"] == ["replicas"]
        assert [*server.states.iterdir()] == [users_file]
        assert (report["requests"] < 200, report["tokens"] < 50_000) == (True, True)
        assert "late-arrival" in results["late-arrival"]["edges"]
        assert "prefix-hit" in results["prefix-hit"]["edges"]
        assert "Column 3 matches layer id 4, before the final norm" in finished.stderr
        assert "Saved layers (columns) not checked with --weights: 2." in finished.stderr

    def test_unrecognised_last_column_is_reported_as_skipped(
        self, switchable_server, server, llama
    ):
        switchable_server[1].write_text("stale_last_column")
        _, _, results = canary(server, "--only", "columns", "--weights", llama)
        assert results["last-column"]["verdict"] == "skip"
        assert "pass the server's layer ids with --layers" in results["last-column"]["reason"]

    def test_weights_that_match_no_column_give_no_verdict(self, server, llama, tmp_path):
        other = shutil.copytree(llama, tmp_path / "other")
        weights = load((llama / "model.safetensors").read_bytes())
        save_file(
            {name: each.flip(0) for name, each in weights.items()}, other / "model.safetensors"
        )
        columns = canary(server, "--only", "columns", "--weights", other)[2]["columns"]
        assert "No saved layer could be matched" in columns["reason"]
        assert (columns["verdict"], columns["max_abs_diff"]) == ("error", None)

    def test_columns_that_differ_from_the_given_layer_ids_fail(self, server, llama):
        _, _, results = canary(server, "--rounds", 1, "--weights", llama, "--layers", "1,2,3,4")
        assert "column 0 holds layer id 0" in results["columns"]["reason"]

    @pytest.mark.parametrize("fault", INJECTED_FAULTS)
    def test_injected_fault_is_caught(self, switchable_server, server, fault):
        switchable_server[1].write_text(fault)
        scenario, kind = INJECTED_FAULTS[fault]
        finished, _, results = canary(server, "--only", scenario)
        assert finished.returncode == 1, finished.stderr
        assert kind in [None, *(each["kind"] for each in results[scenario]["findings"])]

    def test_open_bugs_are_named(self, server):
        only = ("two-completions", "two-prompts", "stop-string", "prompt-embeds")
        _, _, results = canary(server, *(f"--only={name}" for name in only))
        assert [each["findings"][0]["bug"] for each in results.values()] == [
            "completions-share-a-path",
            "prompts-share-a-path",
            "stop-loses-path",
            "embeddings-save-no-rows",
        ]
        assert [*server.states.iterdir()] == []

    def test_failure_prints_a_since_time_that_audit_accepts(
        self, switchable_server, server, tmp_path
    ):
        save_plain(tmp_path / "before.safetensors", 1)
        time.sleep(1)
        process = start_cli("canary", server.url, "--every", 0, env=WITH_KEY)
        read_until(process, "Round 2")
        save_plain(tmp_path / "after.safetensors", 2)
        switchable_server[1].write_text("skip-reused-slots")
        since = read_until(process, "--since ").rpartition("--since ")[2].partition("`")[0]
        assert process.wait() == 1
        os.utime(tmp_path / "after.safetensors")
        _, report = audit(tmp_path, "--since", since)
        assert [each["path"] for each in report["findings"]] == [f"{tmp_path}/after.safetensors"]

    def test_ctrl_c_leaves_no_file(self, server):
        process = start_cli("canary", server.url, "--every", 0, env=WITH_KEY)
        read_until(process, "Round 1")
        wait_for(lambda: len([*server.states.iterdir()]) > 1)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        time.sleep(1)
        assert [*server.states.iterdir()] == []

    def test_bad_key_folder_or_model_is_refused(self, server, tmp_path):
        wrong = cli("canary", server.url, env={"VLLM_API_KEY": "not-the-key"})
        assert_refused(wrong, "rejected the API key")
        assert "not-the-key" not in wrong.stderr
        options = ("--states", tmp_path, "--timeout", 3)
        elsewhere = cli("canary", f"{server.url}/v1/", *options, env=WITH_KEY)
        assert_refused(elsewhere, "the file is not in", "--states")
        assert_refused(cli("canary", server.url, "--model", "x", env=WITH_KEY), "has no model 'x'")


@pytest.mark.engine
@pytest.mark.sweep
def test_old_release_bugs_are_named_with_workaround_flags(llama, tmp_path):
    flags = (*SMALL, "--no-enable-chunked-prefill", "--max-num-batched-tokens", 512)
    with serving(tmp_path, [0, 2, 4], llama, *flags, options=("--vllm", OLD)) as served:
        finished, _, results = canary(served, "--weights", llama, "--layers", "0,2,4")
        assert [*served.states.iterdir()] == []
    bugs = {name: each["findings"][0]["bug"] for name, each in results.items() if each["findings"]}
    assert bugs.items() >= {
        ("columns", "embedding-overwritten"),
        ("late-arrival", "batch-order"),
        ("prefix-hit", "cached-rows-missing"),
        ("streaming", "stream-has-no-path"),
    }
    assert "serve with --no-enable-prefix-caching" in finished.stderr


@pytest.mark.engine
@pytest.mark.sweep
def test_gpu_noise_and_a_server_restart_cause_no_failure(tmp_path):
    model = save_scaled_down_model("Qwen3MoeForCausalLM", tmp_path / "model")
    noisy = {"options": ("--patch", SCRIPTS / "gpu_noise.py"), "port": free_port()}
    with serving(tmp_path, [1, 2, 4], *model, *SMALL, **noisy) as served:
        process = start_cli("canary", served.url, "--every", 0, "--rounds", 4)
        output = read_until(process, "Round 2")
        process.send_signal(signal.SIGSTOP)
    process.send_signal(signal.SIGCONT)
    with serving(tmp_path, [1, 2, 4], *model, *SMALL, **noisy):
        output += process.communicate()[0]
    assert (process.returncode, "Waiting up to" in output) == (0, True), output
    assert [*served.states.iterdir()] == []


@pytest.mark.engine
@pytest.mark.sweep
def test_a_server_that_does_not_extract_is_bad_input(llama, tmp_path):
    with serving(tmp_path, [], llama, *SMALL) as served:
        assert_refused(cli("canary", served.url), "does not extract hidden states")


def test_absent_or_silent_server_is_refused():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}"
        assert_refused(absent := cli("canary", url), "No server answers")
        silent.listen()
        assert_refused(cli("canary", url, "--timeout", 0.5), "sent no reply")
    assert "secret" not in absent.stderr


@pytest.mark.parametrize("path_kind", ["theirs", "other tokens", "link", "pipe"])
def test_cleanup_removes_only_files_with_the_canarys_name_and_tokens(tmp_path, path_kind):
    storage, tokens = (
        Storage(None, 0.1),
        save_plain(users_file := tmp_path / "theirs.safetensors", 1),
    )
    os.utime(users_file, (0, time.time() - 1))
    name = storage.new_name([7, 7] if path_kind == "other tokens" else tokens)
    path = users_file if path_kind == "theirs" else tmp_path / f"{name}.safetensors"
    if path_kind == "other tokens":
        path.write_bytes(users_file.read_bytes())
    elif path_kind == "link":
        path.symlink_to(users_file)
    elif path_kind == "pipe":
        os.mkfifo(path)
    with contextlib.suppress(InputError):
        storage.collect(name, str(path), SavedFile(tokens))
    storage.clean_up(is_final=True)
    assert {*tmp_path.iterdir()} == {users_file, path}


def test_canary_imports_neither_torch_nor_vllm():
    code = "import sys, ehs_repro.canary.command; print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
