"""`check` runs the user's command as written, and says "safe" only about what it ran."""

import json
import re

import pytest

from ehs_repro.cases import ServeLine
from ehs_repro.check import changes, deployment
from ehs_repro.check.scale import plan_for

from .helpers import ROOT, SCRIPTS, cli
from .servers import extraction_flags
from .test_check import run_check

pytestmark = pytest.mark.engine

SPECULATION, TRANSFER = (flags := extraction_flags([1, 2, 3], "states"))[:2], flags[2:]
EXTRACTION = [*SPECULATION, *TRANSFER]
THREE_DRAFTS = [each.replace('tokens": 1', 'tokens": 3') for each in EXTRACTION]
NIXL = json.dumps({"kv_connector": "NixlConnector", "kv_role": "kv_both"})


def test_each_argument_of_vllms_parser_is_unchanged_or_documented(write):
    words = [*EXTRACTION, "-tp", "8", "-cc.cudagraph_capture_sizes", "[512]"]
    plan = plan_for({"tensor_parallel_size": 8})
    case = deployment.client_deployment(plan, ServeLine(arguments=words), False, is_alone=True)
    saved = write("case.json", case.model_dump_json())
    finished = cli("exec", "--", SCRIPTS / "every_serve_argument.py", saved)
    assert finished.returncode == 0, finished.stderr
    result = json.loads(finished.stdout.rpartition("RESULT ")[2])
    every = dict.fromkeys(result["all"], "a value")
    assert len(every) > 300
    # The case copies these from the user's arguments, so they differ only in this walk.
    changed = {*result["changed"], *changes.left_out(every)} - {"block_size"}
    assert "argument_of_a_later_release" in every.keys() - changed
    section = (ROOT / "docs/check.md").read_text().partition("## What it changes")[2]
    documented = re.findall(r"`(--[\w*-]+|MODEL)`", section.partition("\n## ")[0])
    pattern = re.compile("|".join(each.replace("*", ".*") for each in documented))
    assert {name for name in changed if not pattern.fullmatch(changes.flag_for(name))} == set()
    assert all(changes.rule_for(name) for name in changed - changes.cannot_run(every).keys())


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (TRANSFER, 1, "does not select the method extract_hidden_states"),
        (["--config=serve.yaml"], 1, "vLLM ignores --config=serve.yaml"),
        ([*SPECULATION, "--kv-transfer-config", NIXL], 3, "cannot run the connector NixlConnector"),
        (THREE_DRAFTS, 2, "requires num_speculative_tokens to be 1"),
        (["--enable-lora", "--lora-modules", "sql=./no-such-adapter"], 2, "./no-such-adapter"),
        (["-tp", "7"], 2, "must be divisible by tensor parallel size (7)"),
        (["--max-model-len", "9000000"], 2, "greater than the derived max_model_len"),
        (
            ["--enable-auto-tool-choice", "--tool-call-parser", "nope"],
            2,
            "invalid tool call parser",
        ),
    ],
)
def test_a_command_that_saves_nothing_is_answered_before_the_model_runs(
    warm_cli, qwen, write, tmp_path, monkeypatch, arguments, status, phrase
):
    monkeypatch.chdir(tmp_path)
    write("serve.yaml", f"speculative-config: '{SPECULATION[1]}'\n")
    actual, _, report = run_check(warm_cli, tmp_path, "--", qwen, "--enforce-eager", *arguments)
    assert (actual, report["workloads"]) == (status, 0), report["why"]
    assert phrase in report["why"]


def test_a_pasted_variable_reaches_vllm_and_its_secrets_stay_hidden(qwen):
    pasted = f"HF_TOKEN=hf_pasted_secret VLLM_USE_V2_MODEL_RUNNER=0 \\\n  vllm serve {qwen}"
    finished = cli("check", "--json", "-", "--", pasted)
    report = json.loads(finished.stdout)
    assert (finished.returncode, report["answer"]) == (2, "will-not-start")
    assert "Model Runner V1 has been removed" in report["why"]
    assert "hf_pasted_secret" not in finished.stdout + finished.stderr


UNKNOWN_TO_EHS_REPRO = """
from vllm.v1.core.sched.scheduler import Scheduler
from ehs_repro.worker.planting import alter_rows, around

@around(Scheduler, "__init__")
def corrupt_if_asked(build, scheduler, *arguments, **named):
    build(scheduler, *arguments, **named)
    config = scheduler.vllm_config
    has_yarn = "yarn" in str(config.model_config.hf_config)
    if config.additional_config.get("corrupt") and config.lora_config and has_yarn:
        alter_rows(lambda rows: rows.zero_())
"""


def test_arguments_that_ehs_repro_does_not_know_reach_the_server(warm_cli, qwen, write, tmp_path):
    rotary = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
    serve = [qwen, "--enforce-eager", "--enable-lora", "--additional-config", '{"corrupt": true}']
    serve += ["--hf-overrides", json.dumps({"rope_scaling": rotary}), "--port", 9, *EXTRACTION]
    options = ("--card", "l40s", "--patch", write("fault.py", UNKNOWN_TO_EHS_REPRO))
    status, _, report = run_check(warm_cli, tmp_path, *options, "--", *serve)
    (finding,) = (each for each in report["findings"] if not each["warning"])
    assert (status, finding["kind"], finding["confirmed"]) == (1, "zeros", True)
    assert 'name = "a"' in (tmp_path / finding["case_file"]).read_text()
    rows = {each["argument"]: each for each in report["changed_arguments"]}
    assert rows["--port"]["yours"] == "9"
    assert (
        rows["--kv-transfer-config.kv_connector_extra_config.shared_storage_path"]["yours"]
        == "states"
    )
    assert not {"--enable-lora", "--additional-config", "--enforce-eager"} & rows.keys()


def test_a_server_without_lock_files_is_safe_with_a_warning(warm_cli, tmp_path):
    transfer = json.loads(TRANSFER[1])
    transfer["kv_connector_extra_config"]["use_synchronization_lock"] = False
    serve = ["--enforce-eager", *SPECULATION, TRANSFER[0], json.dumps(transfer)]
    _, answer, report = run_check(warm_cli, tmp_path, "--", *serve)
    assert (answer, report["deployed"]) == ("safe", True), report["why"]
    (warning,) = report["warnings"]
    assert warning.startswith("use_synchronization_lock is off")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("arguments", "answer", "phrases"),
    [
        (["--kv-offloading-size", 4, *EXTRACTION], "unsafe", ["offload-replaces-connector"]),
        (
            ["--enable-prompt-embeds", *EXTRACTION],
            "unsafe",
            ["embeddings-save-no-rows", "embedding-mask-unhashed"],
        ),
        (["--distributed-executor-backend", "ray", *EXTRACTION], "not-tested", ["executor"]),
        (SPECULATION, "not-tested", ["without --kv-transfer-config"]),
        (
            [
                "--enable-auto-tool-choice",
                "--tool-call-parser",
                "hermes",
                "--reasoning-parser",
                "qwen3",
            ],
            "safe",
            [],
        ),
    ],
)
def test_flags_select_what_is_tested(warm_cli, qwen, tmp_path, arguments, answer, phrases):
    _, actual, report = run_check(warm_cli, tmp_path, "--", qwen, "--enforce-eager", *arguments)
    assert actual == answer, report["why"]
    assert all(phrase in report["why"] for phrase in phrases)
    assert not any("need the model's tokenizer" in each for each in report["not_exercised"])
