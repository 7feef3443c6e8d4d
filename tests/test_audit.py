"""`ehs-repro audit` on deliberately damaged files: findings, resuming, memory use and Ray."""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save, save_file

from ehs_repro.saved_files.scan import scan_file
from ehs_repro.system import lifeline

from .helpers import (
    SCRIPTS,
    assert_refused,
    audit,
    cli,
    descendants,
    is_running,
    start_cli,
    wait_for,
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("EHS_REPRO_CACHE", str(tmp_path_factory.mktemp("cache")))


def sample(rows=20, columns=3, dtype=torch.bfloat16):
    torch.manual_seed(columns)
    states = torch.randn(rows, columns, 64).to(dtype)
    return {"hidden_states": states, "token_ids": torch.arange(rows)}


def corrupted(where, value, dtype=torch.bfloat16):
    """Return the bytes of a file whose hidden states at index `where` are set to `value`."""
    tensors = sample(dtype=dtype)
    states = tensors["hidden_states"]
    states[where] = value(states) if callable(value) else value
    return save(tensors)


EVERY_ROW = slice(None)
DAMAGED = {
    "empty": (b"", "truncated", []),
    "cut-in-header": (save(sample())[:30], "truncated", []),
    "cut-in-data": (save(sample())[:-1], "truncated", []),
    "text": (b"<html>Not found</html>", "unreadable", []),
    "bad-header": (b"\x03" + bytes(7) + b"{\xff}", "unreadable", []),
    "no-ids": (save({"hidden_states": sample()["hidden_states"]}), "missing-key", []),
    "flat": (save(sample() | {"hidden_states": torch.ones(20, 64)}), "bad-shape", []),
    "short": (save(sample() | {"token_ids": torch.arange(22)}), "row-count", [20, 21]),
    "nan": (corrupted((4, 1, 9), torch.nan), "nan", [4]),
    "inf": (corrupted((19, 2, 0), -torch.inf), "inf", [19]),
    "zero-rows": (corrupted(slice(7, 9), 0), "zero-rows", [7, 8]),
    "zero-in-a-column": (corrupted((3, 2), -0.0), "zero-rows", [3]),
    "zero-layer": (corrupted((EVERY_ROW, 1), 0), "zero-layer", []),
    "copies": (corrupted((EVERY_ROW, 2), lambda states: states[:, 0]), "duplicate-columns", []),
    "four-layers": (save(sample(columns=4)), "odd-shape", []),
    "half": (save(sample(dtype=torch.float16)), "odd-dtype", []),
}
UNCERTAIN = {"flat", "four-layers", "half"}
NAMES = {name: f"cmpl-{number}.safetensors" for number, name in enumerate(DAMAGED)}
EXPECTED = {(NAMES[name], kind, str(rows)) for name, (_, kind, rows) in DAMAGED.items()}
EXPECTED.add((NAMES["copies"], "prefix-conflict", str([*range(20)])))


@pytest.fixture
def corpus(write, tmp_path):
    for name, (data, _, _) in DAMAGED.items():
        write(f"my corpus/{NAMES[name]}", data)
    write("my corpus/deeper/sound.safetensors", save(sample()))
    return tmp_path / "my corpus"


def found(report):
    return {(Path(f["path"]).name, f["kind"], str(f["rows"])) for f in report["findings"]}


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_each_kind_of_damage_is_found_with_its_rows(corpus, tmp_path):
    before = snapshot(corpus)
    finished, report = audit(corpus, "--regenerate", tmp_path / "list")
    assert (finished.returncode, report["schema"], report["files"]) == (1, 1, len(DAMAGED) + 1)
    assert found(report) == EXPECTED
    listed = (tmp_path / "list").read_text().splitlines()
    assert listed == sorted(str(corpus / NAMES[name]) for name in DAMAGED.keys() - UNCERTAIN)
    assert "Without --model, a scan cannot prove" in finished.stderr
    assert snapshot(corpus) == before


def test_quick_reports_only_damage_visible_in_headers(corpus):
    in_values = {"nan", "inf", "zero-rows", "zero-layer", "duplicate-columns", "prefix-conflict"}
    assert found(audit(corpus, "--quick")[1]) == {e for e in EXPECTED if e[1] not in in_values}


@given(
    st.sampled_from([torch.bfloat16, torch.float16, torch.float32, torch.float64]),
    st.dictionaries(st.integers(0, 2999), st.sampled_from(["nan", "inf", "zero-rows"]), max_size=6),
)
def test_damaged_rows_are_located_in_any_dtype_and_across_chunks(tmp_path_factory, dtype, damage):
    tensors = sample(3000, dtype=dtype)
    tensors["hidden_states"][:, 0, 0] = 65504
    for row, kind in damage.items():
        tensors["hidden_states"][row] = {"nan": torch.nan, "inf": torch.inf, "zero-rows": 0}[kind]
    save_file(tensors, path := tmp_path_factory.getbasetemp() / "drawn.safetensors")
    findings = scan_file(str(path), quick=False).findings
    assert {row: finding.kind for finding in findings for row in finding.rows} == damage


@given(st.integers(0, 170), st.binary(min_size=1, max_size=3))
def test_corrupt_header_never_crashes_the_scan(tmp_path_factory, at, noise):
    data = bytearray(save(sample()))
    data[at : at + len(noise)] = noise
    (path := tmp_path_factory.getbasetemp() / "noisy.safetensors").write_bytes(data)
    scanned = scan_file(str(path), quick=False)
    assert scanned.findings or scanned.skipped or scanned.unjudged or scanned.row_shape == [3, 64]


def test_repeated_request_and_leftover_lock_file_are_not_findings(write, tmp_path):
    for name in ("a", "b"):
        write(f"{name}.safetensors", save(sample()))
    write("a.safetensors.lock", "")
    finished, report = audit(tmp_path)
    assert (finished.returncode, report["files"], report["findings"]) == (0, 2, [])


def test_missing_numbers_are_reported_and_a_locked_file_counts_as_being_written(write, tmp_path):
    for row in (0, 1, 4):
        write(f"hidden_states/hs_{row}.safetensors", save(sample()))
    partial = write("hidden_states/hs_5.safetensors", save(sample())[:500])
    with write("hidden_states/hs_5.safetensors.lock", "").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _, report = audit(tmp_path)
    assert found(report) == {(f"hs_{row}.safetensors", "missing-file", "[]") for row in (2, 3)}
    assert report["being_written"] == [str(partial)]


def test_fifos_and_bad_symlinks_do_not_stop_the_scan(write, tmp_path):
    write("sound.safetensors", save(sample()))
    os.mkfifo(tmp_path / "hs_0.safetensors")
    (tmp_path / "hs_1.safetensors").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to(tmp_path)
    _, report = audit(tmp_path)
    assert found(report) == {(f"hs_{n}.safetensors", "unreadable", "[]") for n in (0, 1)}


def test_non_ascii_name_is_escaped_in_the_report_but_not_in_the_regenerate_list(write, tmp_path):
    path, ascii_terminal = (
        write("é.safetensors", save(sample())[:-1]),
        {"PYTHONIOENCODING": "ascii"},
    )
    assert r"\xe9.safetensors: truncated" in cli("audit", tmp_path, env=ascii_terminal).stdout
    assert cli("audit", tmp_path, "--regenerate", "-", env=ascii_terminal).stdout == f"{path}\n"


def test_bad_arguments_exit_with_status_2(tmp_path):
    assert_refused(cli("audit", tmp_path), "no .safetensors file")
    assert_refused(cli("audit", tmp_path / "nowhere"), "does not exist")
    assert_refused(cli("audit", tmp_path, "--layers", "1"), "needs --model")


def write_zeros(path, rows):
    """Write a file of all-zero states. It is sparse, so a large one takes no disk space."""
    size = rows * 4 * 4096 * 2
    header = {
        "hidden_states": {"dtype": "BF16", "shape": [rows, 4, 4096], "data_offsets": [0, size]},
        "token_ids": {"dtype": "I64", "shape": [rows], "data_offsets": [size, size + 8 * rows]},
    }
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + size + 8 * rows)


def test_memory_does_not_grow_with_the_file(tmp_path):
    write_zeros(path := tmp_path / "large.safetensors", 20_000)
    tracemalloc.start()
    (finding,) = scan_file(str(path), quick=False).findings
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (finding.kind, len(finding.rows)) == ("zero-rows", 20_000)
    assert peak < 10**7 < path.stat().st_size / 60


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.sweep
def test_interrupted_scan_resumes_and_rereads_a_changed_file(tmp_path, ending):
    for number in range(8):
        write_zeros(tmp_path / f"{number}.safetensors", 3000)
    state = Path(os.environ["EHS_REPRO_CACHE"])
    with start_cli("audit", tmp_path, "--jobs", 1) as scan:
        wait_for(lambda: any(f.read_text().count("\n") > 2 for f in state.glob("*/*.jsonl")))
        workers = descendants(scan.pid)
        scan.send_signal(ending)
        scan.communicate(timeout=30)
    assert scan.returncode == (130 if ending == signal.SIGINT else -ending)
    wait_for(lambda: not any(map(is_running, workers)), 10)
    os.truncate(tmp_path / "0.safetensors", 1000)
    finished, report = audit(tmp_path)
    assert "Resuming, with" in finished.stderr
    assert [finding["kind"] for finding in report["findings"]] == ["truncated"] + ["zero-rows"] * 7
    assert list(state.glob("*/*.jsonl")) == []


@pytest.fixture
def ray_address(monkeypatch):
    # With cluster mode off, Ray uses loopback as its address and opens no outside connection.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with lifeline.running([sys.executable, SCRIPTS / "ray_head.py"], text=True, **pipes) as head:
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        yield address
        head.communicate(timeout=60)


@pytest.mark.full
def test_scan_on_a_ray_cluster_gives_the_same_findings(corpus, ray_address):
    finished, report = audit(corpus, "--ray", ray_address)
    assert (finished.returncode, found(report)) == (1, EXPECTED)
