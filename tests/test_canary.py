"""`canary`, against real servers."""

import contextlib
import json
import os
import re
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
from .servers import free_port, save_shrunk, serving

KEY = "the-key-of-this-server"
WITH_KEY = {"VLLM_API_KEY": KEY}
SMALL = ("--enforce-eager", "--max-model-len", 300, "--block-size", 16)
SMALL += ("--kv-cache-memory-bytes", 8 << 20, "--max-num-seqs", 16)
PLANTED = {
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
    finished = cli("canary", served.url, *options, "--json", "-", env=WITH_KEY)
    assert finished.stdout, finished.stderr
    assert KEY not in finished.stdout + finished.stderr
    report = json.loads(finished.stdout)
    return finished, report, {each["case"]: each for each in report["results"]}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """With small states, beside which the 1 that `change-value` adds is past the tolerance."""
    folder, *_ = save_shrunk("LlamaForCausalLM", tmp_path_factory.mktemp("llama") / "model")
    weights = load((folder / "model.safetensors").read_bytes())
    small = {name: weights[name] / 16 for name in weights if re.search("embed|o_proj|down_", name)}
    save_file(weights | small, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module")
def switched(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    (switch := folder / "switch").touch()
    options = ("--patch", SCRIPTS / "switched_faults.py", "--env", f"FAULT_SWITCH={switch}")
    options += ("--env", f"FAULTS=skip-reused-slots {' '.join(map(_patch_of, PLANTED))}")
    flags = (*SMALL, "--dtype", "bfloat16", "--api-key", KEY, "--max-num-batched-tokens", 128)
    flags += ("--enable-prompt-embeds",)
    with serving(
        folder, [0, 2, 3, 4], llama, *flags, options=options, start_method="spawn"
    ) as served:
        yield served, switch


@pytest.fixture
def server(switched):
    served, switch = switched
    switch.write_text("")
    yield served
    for file in served.states.iterdir():
        file.unlink()


@pytest.mark.engine
class TestOnOneServer:
    def test_a_healthy_server_passes_and_keeps_no_trace(self, server, llama):
        (theirs := server.states / "cmpl-theirs-0.safetensors").write_text("theirs")
        finished, report, results = canary(server, "--weights", llama, "--layers", 0, 2, 3, 4)
        assert finished.returncode == 0, finished.stderr
        assert [name for name in results if results[name]["verdict"] != "pass"] == ["replicas"]
        assert [*server.states.iterdir()] == [theirs]
        assert (report["requests"] < 200, report["tokens"] < 50_000) == (True, True)
        assert "late-arrival" in results["late-arrival"]["edges"]
        assert "prefix-hit" in results["prefix-hit"]["edges"]
        assert "Column 3 matches layer id 4, before the final norm" in finished.stderr
        assert "Columns not compared with the weights: 2." in finished.stderr

    def test_a_last_column_that_is_not_recognised_is_said_to_be_unchecked(
        self, switched, server, llama
    ):
        switched[1].write_text("stale_last_column")
        _, _, results = canary(server, "--only", "columns", "--weights", llama)
        assert results["last-column"]["verdict"] == "skip"
        assert "pass its layer ids with --layers" in results["last-column"]["reason"]

    def test_columns_that_are_not_the_ids_given_fail(self, server, llama):
        _, _, results = canary(server, "--rounds", 1, "--weights", llama, "--layers", "1,2,3,4")
        assert "column 0 holds layer id 0" in results["columns"]["reason"]

    @pytest.mark.parametrize("fault", PLANTED)
    def test_a_planted_fault_is_caught(self, switched, server, fault):
        switched[1].write_text(fault)
        scenario, kind = PLANTED[fault]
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

    def test_a_failure_gives_the_time_from_which_audit_lists_files(
        self, switched, server, tmp_path
    ):
        save_plain(tmp_path / "before.safetensors", 1)
        time.sleep(1)
        watching = start_cli("canary", server.url, "--every", 0, env=WITH_KEY)
        read_until(watching, "Round 2")
        save_plain(tmp_path / "after.safetensors", 2)
        switched[1].write_text("skip-reused-slots")
        since = read_until(watching, "--since ").rpartition("--since ")[2].partition("`")[0]
        assert watching.wait() == 1
        os.utime(tmp_path / "after.safetensors")
        _, report = audit(tmp_path, "--since", since)
        assert [each["path"] for each in report["findings"]] == [f"{tmp_path}/after.safetensors"]

    def test_ctrl_c_leaves_no_file(self, server):
        watching = start_cli("canary", server.url, "--every", 0, env=WITH_KEY)
        read_until(watching, "Round 1")
        wait_for(lambda: len([*server.states.iterdir()]) > 1)
        watching.send_signal(signal.SIGINT)
        assert watching.wait() == 130
        time.sleep(1)
        assert [*server.states.iterdir()] == []

    def test_bad_input_gets_one_sentence(self, server, tmp_path):
        wrong = cli("canary", server.url, env={"VLLM_API_KEY": "not-the-key"})
        assert_refused(wrong, "rejected the API key")
        assert "not-the-key" not in wrong.stderr
        options = ("--states", tmp_path, "--timeout", 3)
        elsewhere = cli("canary", f"{server.url}/v1/", *options, env=WITH_KEY)
        assert_refused(elsewhere, "the file is not in", "--states")
        assert_refused(cli("canary", server.url, "--model", "x", env=WITH_KEY), "has no model 'x'")


@pytest.mark.engine
def test_the_old_releases_bugs_are_named_with_their_flags(llama, tmp_path):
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
def test_noise_and_flips_are_no_alarm_and_a_restart_is_survived(tmp_path):
    model = save_shrunk("Qwen3MoeForCausalLM", tmp_path / "model")
    noisy = {"options": ("--patch", SCRIPTS / "gpu_noise.py"), "port": free_port()}
    with serving(tmp_path, [1, 2, 4], *model, *SMALL, **noisy) as served:
        watching = start_cli("canary", served.url, "--every", 0, "--rounds", 4)
        said = read_until(watching, "Round 2")
        watching.send_signal(signal.SIGSTOP)
    watching.send_signal(signal.SIGCONT)
    with serving(tmp_path, [1, 2, 4], *model, *SMALL, **noisy):
        said += watching.communicate()[0]
    assert (watching.returncode, "Waiting up to" in said) == (0, True), said
    assert [*served.states.iterdir()] == []


@pytest.mark.engine
def test_a_server_that_does_not_extract_is_bad_input(llama, tmp_path):
    with serving(tmp_path, [], llama, *SMALL) as served:
        assert_refused(cli("canary", served.url), "does not extract hidden states")


def test_no_server_and_no_reply_get_one_sentence():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        url = f"http://me:secret@127.0.0.1:{silent.getsockname()[1]}"
        assert_refused(absent := cli("canary", url), "No server answers")
        silent.listen()
        assert_refused(cli("canary", url, "--timeout", 0.5), "sent no reply")
    assert "secret" not in absent.stderr


@pytest.mark.parametrize("named", ["theirs", "other tokens", "link", "pipe"])
def test_only_a_file_with_our_name_and_tokens_is_removed(tmp_path, named):
    storage, tokens = Storage(None, 0.1), save_plain(theirs := tmp_path / "theirs.safetensors", 1)
    os.utime(theirs, (0, time.time() - 1))
    name = storage.new_name([7, 7] if named == "other tokens" else tokens)
    path = theirs if named == "theirs" else tmp_path / f"{name}.safetensors"
    if named == "other tokens":
        path.write_bytes(theirs.read_bytes())
    elif named == "link":
        path.symlink_to(theirs)
    elif named == "pipe":
        os.mkfifo(path)
    with contextlib.suppress(InputError):
        storage.collect(name, str(path), SavedFile(tokens))
    storage.clean_up(is_final=True)
    assert {*tmp_path.iterdir()} == {theirs, path}


def test_it_imports_neither_torch_nor_vllm():
    code = "import sys, ehs_repro.canary.command; print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
