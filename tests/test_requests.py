"""Inputs other than token ids: which requests share cached blocks, and what they must generate."""

import ast
import re
from importlib.metadata import distribution

import pytest

from .helpers import ROOT, SCRIPTS

# Each row is (the input that is removed from the hash, case, finding's detail, the two requests).
BLOCK_HASH_FAULTS = [
    ("tokens", "cache-salt", "tokens", (4, 0)),
    ("parent", "repeated-block", "tokens", (2, 0)),
    ("salt", "cache-salt", "cache-salt", (1, 0)),
    ("skip-flag", "cache-salt", "skipped-cache", (5, 2)),
    ("embeddings", "embeds-prefix", "embeddings", (1, 0)),
    ("image", "image-prefix", "image", (1, 0)),
    ("adapter", "lora-prefix", "adapter", (1, 0)),
    ("adapter-name", "lora-prefix", "adapter", (4, 0)),
    ("adapter-path", "lora-prefix", "adapter-folder", (3, 0)),
    ("next-token", "drafter-prefix", "next-token", (1, 0)),
]


def run_without(name, case, newest, write):
    fault = write("fault.py", f"INPUT = {name!r}\n{(SCRIPTS / 'block_hash_faults.py').read_text()}")
    return newest.run(case, fault)


@pytest.mark.parametrize(("name", "case", "detail", "requests"), BLOCK_HASH_FAULTS)
def test_a_missing_hash_input_names_both_requests(newest, write, name, case, detail, requests):
    first = run_without(name, case, newest, write).findings[0]
    assert (first.kind, first.detail, first.bug) == ("false-prefix-hit", detail, None)
    assert tuple(map(int, re.findall(r"request (\d+)", first.message))) == requests


def test_equal_requests_must_still_share_blocks(newest, write):
    (finding,) = run_without("request-id", "cache-salt", newest, write).findings
    assert finding.kind == "missed-prefix-hit"
    assert re.findall(r"request (\d+)", finding.message) == ["3", "0"]


def test_every_request_that_gets_the_wrong_blocks_is_named(newest, write):
    case = (ROOT / "cases/open/embeds-mask.toml").read_text()
    (second,) = re.findall(r"(?m)^.*arrive_step = 2.*\n", case)
    twice = case.replace(second, second + second.replace("arrive_step = 2", "arrive_step = 4"))
    findings = newest.run(write("twice.toml", twice)).findings
    assert [each.request for each in findings if each.kind == "false-prefix-hit"] == [1, 2]
    assert {each.bug for each in findings} == {"embedding-mask-unhashed"}


def test_the_manual_classifies_every_field_of_vllms_request():
    # Read the source, because importing vLLM would patch Transformers for the other tests.
    module = ast.parse(distribution("vllm").locate_file("vllm/v1/request.py").read_text())
    request = next(each for each in module.body if getattr(each, "name", "") == "Request")
    init = next(each for each in request.body if getattr(each, "name", "") == "__init__")
    table = (ROOT / "docs/requests.md").read_text().partition("## vLLM's request fields")[2]
    first_cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    listed = {*re.findall(r"`(\w+)`", "".join(first_cells))}
    assert listed == {argument.arg for argument in init.args.args[1:]}


THROUGH_THE_SERVER = """
model = "LlamaForCausalLM"
via = "server"
needs = ["lora", "adapter-reloaded", "cache-salt", "isolated-prefix", "sampling-changed-output"]
engine = { enforce_eager = true }
[[requests]]
prompt_len = 34
adapter = { name = "a" }
[[requests]]
prompt_len = 34
shares_prefix = { request = 0, tokens = 34 }
adapter = { name = "a", version = 1, folder = "new" }
cache_salt = "one"
[[requests]]
prompt_len = 8
max_tokens = 4
sampling = { bad_word = { start = 1 }, logit_bias = 2, frequency_penalty = 1 }
[[requests]]
prompt_len = 8
max_tokens = 4
sampling = { structured_output = true }
"""


@pytest.mark.sweep
def test_the_server_gets_adapters_salts_and_sampling_settings(newest, write):
    result = newest.run(write("served.toml", THROUGH_THE_SERVER))
    assert result.verdict == "pass", result.reason


QUANTIZED_CACHE = """
model = "{model}ForCausalLM"
layers = [1, 2, 3, 4]
needs = ["quantized-cache"]
requests = [
    {{ prompt_len = 68, max_tokens = 3 }},
    {{ prompt_len = 36, max_tokens = 3, arrive_step = 2 }},
]
[engine]
kv_cache_dtype = "{dtype}"
enforce_eager = true
enable_chunked_prefill = true
max_num_batched_tokens = 48
"""


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "dtype", "tolerance"),
    [
        *((model, "fp8", 0.2) for model in ("Llama", "Qwen3", "Qwen3Moe", "Gemma4", "GptOss")),
        *((model, "fp8_per_token_head", 0.2) for model in ("Llama", "Qwen3Moe", "GptOss")),
        *((model, "int8_per_token_head", 0.1) for model in ("Llama", "Qwen3Moe", "Gemma4")),
        *(("Llama", f"turboquant_{bits}", 0.2) for bits in ("k8v4", "4bit_nc", "3bit_nc")),
    ],
)
def test_a_quantized_cache_is_within_its_tolerance_and_can_fail(
    newest, write, model, dtype, tolerance
):
    case = write("cache.toml", QUANTIZED_CACHE.format(model=model, dtype=dtype))
    result = newest.run(case)
    assert (result.verdict, result.tolerance) == ("pass", pytest.approx(tolerance)), result.reason
    assert newest.run(case, "shift-rows").verdict == "fail"
