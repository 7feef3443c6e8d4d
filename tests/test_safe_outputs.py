"""No command overwrites a user's file with a report, or writes a secret to any output."""

import json
import os
import shlex
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ehs_repro.results import Result
from ehs_repro.system import redaction

from .corpora import save_plain
from .fake_server import fake_server
from .helpers import OLD, RELEASED, SECRET, assert_no_secret, assert_refused, cli

REPORTS = {
    ("run-all", "eager"): ("--json", "--junit", "--markdown"),
    ("case", "eager"): ("--json", "--junit", "--markdown"),
    ("models", "LlamaForCausalLM"): ("--json", "--junit", "--markdown"),
    ("check",): ("--json", "--junit", "--markdown"),
    ("hunt",): ("--json", "--junit", "--markdown"),
    ("fix",): ("--json", "--junit", "--markdown"),
    ("matrix", "--vllm", OLD): ("--json", "--markdown"),
    ("canary", "127.0.0.1:9"): ("--json", "--junit", "--markdown"),
    ("audit", "."): ("--json", "--html", "--regenerate"),
}


@pytest.mark.parametrize(
    ("command", "option"), [(command, option) for command in REPORTS for option in REPORTS[command]]
)
def test_report_never_overwrites_an_unrelated_file(warm_cli, write, command, option):
    notes = write("notes.txt", "My notes.\n")
    assert_refused(warm_cli(*command, option, notes), "not an earlier", str(notes))
    assert notes.read_text() == "My notes.\n"


@pytest.mark.parametrize("option", REPORTS["audit", "."])
@pytest.mark.parametrize("first_is_empty", [False, True])
def test_shell_glob_after_an_output_option_overwrites_no_data(
    warm_cli, tmp_path, option, first_is_empty
):
    paths = [tmp_path / f"hs_{number}.safetensors" for number in range(3)]
    for seed, path in enumerate(paths):
        save_plain(path, seed)
    os.truncate(paths[0], 0 if first_is_empty else paths[0].stat().st_size)
    before = paths[0].read_bytes()
    assert_refused(warm_cli("audit", option, *paths), "would replace")
    assert paths[0].read_bytes() == before


def test_report_may_overwrite_an_earlier_report_or_empty_file_but_not_an_input(
    warm_cli, write, tmp_path
):
    write("data/hs_0.safetensors", "")
    reports = {option: write(f"report{option}", "") for option in REPORTS["audit", "."]}
    command = ["audit", tmp_path / "data", *(word for pair in reports.items() for word in pair)]
    assert [warm_cli(*command).returncode for _ in range(2)] == [1, 1]
    assert_refused(warm_cli("audit", tmp_path, "--html", reports["--json"]), "not an earlier")
    assert_refused(warm_cli("audit", reports["--json"], "--json", reports["--json"]), "an input")
    options = ["--json", write("old.json", (RELEASED / "011f34f/report.json").read_text())]
    options += ["--junit", tmp_path / "junit", "--markdown", tmp_path / "markdown"]
    assert [warm_cli("fix", *options).returncode for _ in range(2)] == [0, 0]


@pytest.fixture
def no_known_secrets(monkeypatch):
    monkeypatch.setattr(redaction, "_patterns", {})


@pytest.mark.parametrize("value", [SECRET, "abc", 'it\'s "x"\\é 1234'])
@pytest.mark.parametrize(
    "line",
    [
        "--hf-token {}",
        "--hf_token={}",
        "--hf-t {}",
        "--apikey {}",
        "--api-kye {}",
        "--api-key first {}",
        "--env HF_TOKEN={}",
        "--env=AWS_SECRET_ACCESS_KEY={}",
        "VLLM_API_KEY={} vllm serve",
        "--kv-transfer-config.kv_connector_extra_config.password {}",
    ],
)
def test_a_secret_is_hidden_however_it_is_passed_and_quoted(no_known_secrets, line, value):
    words = [word.format(value) for word in line.split()]
    redaction.remember_arguments(words)
    expected = [word.format("HIDDEN") for word in line.replace("first", "{}").split()]
    assert shlex.split(redaction.redact(shlex.join(words))) == expected
    assert json.loads(redaction.redact(json.dumps(words))) == expected


@pytest.mark.parametrize(
    "line",
    [
        "Qwen/Qwen3-8B --max-num-batched-tokens 12345678 --tokenizer some/tokenizer-1",
        "--api-server-count 2 --hf-config-path some/folder-1 --hf-overrides {}",
        "--env TOKENIZERS_PARALLELISM=false-12345 --long-prefill-token-threshold 10000000",
    ],
)
def test_ordinary_arguments_are_not_redacted(no_known_secrets, line):
    redaction.remember_arguments(line.split())
    assert redaction.redact(line) == line


@given(st.from_regex(r"[a-z0-9]{1,7}", fullmatch=True))
def test_short_api_key_does_not_redact_unrelated_text(key):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(redaction, "_patterns", {})
        redaction.remember_arguments(["--api-key", key])
        result = Result(case=key, verdict="skip", log=f"/data/{key}/vllm.log").model_dump_json()
        assert redaction.redact(result) == result


def commands_with_a_secret(write, qwen):
    common = ["--env", f"HF_TOKEN={SECRET}", "--work-dir", "logs"]
    reports = ["--json", "r.json", "--junit", "r.xml", "--markdown", "r.md"]
    leak = write("in/leak.py", "import os\nraise ValueError(os.environ['HF_TOKEN'])\n")
    config = write("in/serve.yaml", f"hf-token: {SECRET}\napikey:\n  - {SECRET}2\n")
    search = [*common, *reports, "--patch", "nan-value"]
    check = ["check", "--scaled-only", "--time", 0, "--work-dir", "logs", *reports, "--"]
    return {
        "run-all": ["run-all", "eager", "--vllm", OLD, *common, *reports, "--patch", leak],
        "case": ["case", "eager", "--vllm", OLD, *common, *reports, "--patch", leak],
        "models": ["models", "LlamaForCausalLM", *common, *reports, "--patch", leak],
        "hunt": ["hunt", "--workloads", 1, *search],
        "check": [*check[:-1], *search[:2], *search[-2:], "--", "--hf-token", SECRET],
        "check-misspelt": [*check, qwen, "--apikey", SECRET],
        "check-config": [*check, qwen, "--config", config],
        "matrix": ["matrix", "eager", "--vllm", OLD, *common, "--json", "r.json", "--patch", leak],
        "bisect": ["bisect", "eager", "--good", OLD, "--bad", OLD, *common],
        "fix": ["fix", "--connector-config", json.dumps({"password": SECRET}), "--apply", "x"],
        "exec": ["exec", "--env", f"HF_TOKEN={SECRET}", f"--apikey={SECRET}", "x.py"],
        "audit": ["audit", f"https://me:{SECRET}@127.0.0.1/data"],
        "list": ["list", "--", "--api-key", SECRET],
        "layers": ["layers", f"HF_TOKEN={SECRET}", "--num-layers", 4],
        "envs": ["envs", "--remove", f"HF_TOKEN={SECRET}"],
    }


# Each of these imports vLLM again, and writes its reports with the same code as another command.
SWEPT_COMMANDS = ("case", "models", "hunt", "check-misspelt", "matrix", "bisect")


@pytest.mark.engine
@pytest.mark.parametrize(
    "command",
    [
        pytest.param(name, marks=[pytest.mark.sweep] if name in SWEPT_COMMANDS else [])
        for name in commands_with_a_secret(lambda name, text: name, None)
    ],
)
def test_secret_reaches_no_output_or_file(write, qwen, tmp_path, monkeypatch, command):
    arguments = commands_with_a_secret(write, qwen)[command]
    (folder := tmp_path / "out").mkdir()
    monkeypatch.chdir(folder)
    finished = cli(*arguments)
    assert_no_secret(finished, folder)
    written = "".join(path.read_text() for path in folder.rglob("*.log"))
    is_echoed = command not in ("bisect", "fix", "exec")
    assert ("HIDDEN" in finished.stdout + finished.stderr + written) == is_echoed, finished.stderr


def test_api_key_echoed_by_the_server_is_redacted_in_reports(tmp_path):
    with fake_server(tmp_path / "states") as fake:
        fake.stream_status = 500
        reports = [f"--{kind}={tmp_path / kind}" for kind in ("json", "junit", "markdown")]
        finished = cli("canary", fake.url, *reports, env={"VLLM_API_KEY": SECRET})
    assert "Bearer HIDDEN" in Path(tmp_path / "json").read_text()
    assert_no_secret(finished, tmp_path)
