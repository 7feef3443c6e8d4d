"""`ehs-repro models` and the reference computation, on scaled-down real architectures."""

import json

import pytest
import torch
import transformers

from ehs_repro.cases import Case
from ehs_repro.catalog import records
from ehs_repro.errors import InputError
from ehs_repro.installations import NEWEST_TESTED
from ehs_repro.runner.jobs import run_job
from ehs_repro.session.expectations import judged_architectures
from ehs_repro.virtual_gpu import GPU_MODEL_VARIABLE
from ehs_repro.worker.models.architectures.model_spec import model_spec_for
from ehs_repro.worker.references.factory import model_for

from .helpers import OLD, SMALL_CASE, assert_refused

pytestmark = pytest.mark.engine

FAMILIES = [
    f"{name}ForCausalLM"
    for name in """AXK1 Afmoe Apertus Cohere2Moe DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4
    GPTBigCode Gemma4 GlmMoeDsa GptOss Granite HunYuanMoEV1 KimiLinear Llama Llama4 MiniMaxM2
    NemotronH Olmo3 Phi3 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe""".split()  # noqa: SIM905
] + [f"{name}ForConditionalGeneration" for name in ("Qwen2_5_VL", "Qwen3VL", "KimiK25")]


# This leaves out the architectures whose reference is vLLM's own model, because every run of those
# checks the tolerance itself.
JUDGED = [
    name for name in judged_architectures(NEWEST_TESTED) if model_spec_for(name, None).class_name
]


@pytest.mark.parametrize("card", ["l40s", "h100"])  # A B200 has the sizes of an H100.
@pytest.mark.parametrize(
    ("name", "cache"), [(name, "auto") for name in JUDGED] + [(name, "fp8") for name in FAMILIES]
)
@pytest.mark.sweep
def test_tolerance_allows_rounding_but_not_wrong_layer_lost_residual_or_shifted_row(
    monkeypatch, name, cache, card
):
    monkeypatch.setenv(GPU_MODEL_VARIABLE, card)
    case = Case(model=name, engine={"kv_cache_dtype": cache}, requests=[{"prompt_len": 12}])
    model = model_for(case)
    (prompt,) = model.prompts(case.requests, 0)
    correct = model.states(prompt, list(range(model.num_layers + 1)))
    later, earlier = correct[:, 1:], correct[:, :-1]
    seen = {
        "rounding": model.differs(correct.to(model.dtype), correct).any(),
        "wrong layer": model.differs(earlier, later).any(dim=0).all(),
        "lost residual": model.differs(later - earlier, later).any(dim=0).all(),
        "shifted row": model.differs(correct.roll(1, dims=0), correct).any(dim=1).all(),
    }
    assert [fault for fault in seen if seen[fault]] == [*seen][1:]


def models(warm_cli, *arguments):
    finished = warm_cli("models", *arguments, "--json", "-")
    return finished, {each["case"]: each for each in json.loads(finished.stdout)["results"]}


@pytest.mark.sweep
def test_glm5_layer_id_0_is_reported_to_hold_the_final_state(warm_cli):
    finished, results = models(warm_cli, "GlmMoeDsaForCausalLM", "Qwen3MoeForCausalLM")
    glm, qwen = results.values()
    assert finished.returncode == 1
    assert [*glm["ids"].values()] == [*["wrong"] * 4, "crashes"]
    assert "holds layer 4, but should hold layer 0. Layer 4 is the model's final" in glm["reason"]
    assert "captured the tensor at vllm/models/deepseek_v32/nvidia/model.py:" in glm["reason"]
    assert "sparse-partial-sum" in {each["bug"] for each in glm["findings"]}
    assert qwen["verdict"] == "pass"
    assert {"graph-replay", "tensor-ranks"} <= {*qwen["edges"]}


@pytest.mark.sweep
def test_dense_and_moe_models_run_on_the_old_release(warm_cli):
    _, results = models(warm_cli, "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "--vllm", OLD)
    assert [[*each["ids"].values()] for each in results.values()] == [["wrong", *["right"] * 4]] * 2


def test_scaling_down_a_users_config_keeps_its_layer_types(warm_cli, tmp_path):
    kinds = ["full_attention"] * 30 + ["sliding_attention"] * 2
    config = transformers.Olmo3Config(layer_types=kinds, sliding_window=512)
    config.architectures = ["Olmo3ForCausalLM"]
    config.save_pretrained(tmp_path)
    finished, _ = models(warm_cli, tmp_path, "--work-dir", tmp_path)
    scaled_down = json.loads(next(tmp_path.rglob("model/config.json")).read_text())
    assert finished.returncode == 0
    assert (scaled_down["layer_types"][-2:], scaled_down["num_hidden_layers"]) == (kinds[29:31], 4)


def test_scaled_logits_are_detected(newest, write):
    scales_logits = """
from vllm.model_executor.models.qwen3 import Qwen3ForCausalLM
from ehs_repro.worker.planting import around

around(Qwen3ForCausalLM, "compute_logits")(lambda compute, *args: compute(*args) * 1.5)
"""
    case = write(
        "case.toml",
        'model = "Qwen3ForCausalLM"\nrequests = [{ prompt_len = 5 }]\nengine.enforce_eager = true',
    )
    assert [each.kind for each in newest.run(case, write("hot.py", scales_logits)).findings] == [
        "wrong-logits"
    ]


def test_patching_transformers_in_the_worker_does_not_affect_the_reference(newest, write):
    breaks_transformers = "import transformers\ntransformers.Qwen3Model.forward = None\n"
    case = write("case.toml", 'model = "Qwen3ForCausalLM"\n' + SMALL_CASE)
    result = newest.run(case, write("spoil.py", breaks_transformers))
    assert result.verdict == "pass", result.reason


def test_reference_process_reports_an_exception_and_survives_it(newest, write):
    bad_query = """
from ehs_repro.cases import Case
from ehs_repro.worker.references.factory import isolated_model

model = isolated_model(Case(model="Qwen3ForCausalLM", requests=[{"prompt_len": 1}]), None)
try:
    model.states([10**9], [0])
except Exception as error:
    raise ValueError(f"{error} {model.num_layers} layers") from None
"""
    reason = newest.run("eager", write("ask.py", bad_query)).reason
    assert ("IndexError" in reason, "4 layers" in reason) == (True, True), reason


def test_unbuildable_model_has_no_verdict_and_a_typo_is_bad_input(warm_cli):
    finished, results = models(warm_cli, "Plamo3ForCausalLM")
    assert (finished.returncode, results["Plamo3ForCausalLM"]["ids"]) == (3, {})
    assert_refused(warm_cli("models", "Qwen3ForCasualLM"), "Did you mean 'Qwen3ForCausalLM'?")


@pytest.mark.parametrize(
    ("starts", "message"), [([9, 2], "image_starts must rise"), ([19], "prompt_len must be")]
)
def test_images_that_do_not_fit_their_prompt_are_refused(starts, message):
    request = {"prompt_len": 20, "image": True, "image_starts": starts}
    case = Case(model="Qwen3VLForConditionalGeneration", requests=[request])
    with pytest.raises(InputError, match=message):
        model_for(case).prompts(case.requests, 0)


def test_an_image_changes_the_reference():
    case = Case(
        model="Qwen3VLForConditionalGeneration", requests=[{"prompt_len": 20, "image": True}]
    )
    model = model_for(case)
    first, second = (
        model.states(model.prompts(case.requests, serial)[0], [0]) for serial in (0, 1)
    )
    assert torch.equal(first[1], second[1])  # The token that opens an image.
    assert model.differs(first[2], second[2]).all()


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("Qwen3ForCausalLM", {"kind": "before-norm", "logit_scale": 1, "soft_cap": None}),
        ("Cohere2MoeForCausalLM", {"kind": "before-norm", "logit_scale": 0.0625}),
        ("VaultGemmaForCausalLM", {"kind": "before-norm", "soft_cap": 30}),
        ("DeepseekV4ForCausalLM", {"kind": "not-head-input"}),
    ],
)
def test_final_state_is_measured_with_transformers(name, fields):
    measured = model_for(Case(model=name, requests=[{"prompt_len": 1}])).final_state
    assert measured.model_dump().items() >= fields.items()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("Inkling2ForConditionalGeneration", "after-norm"),
        ("KimiK3ForConditionalGeneration", "not-head-input"),
    ],
)
def test_final_state_is_measured_with_vllms_own_model(newest, write, name, kind):
    text = f'model = "{name}"\nlayers = [4]\nengine.enforce_eager = true\n'
    job = newest.job(write("case.toml", text + "requests = [{ prompt_len = 2 }]"))
    result = run_job(newest.workers, job.changed(measures_final_state=True), 300).result
    assert (result.verdict, result.final_state.kind) == ("pass", kind), result.reason


def test_every_architecture_with_a_verdict_has_a_recorded_final_state():
    recorded = records.verdicts(NEWEST_TESTED)
    assert recorded["final_states"].keys() == recorded["architectures"].keys()


def test_a_model_does_not_generate_a_placeholder_for_audio():
    model = model_for(Case(model="Gemma4ForConditionalGeneration", requests=[{"prompt_len": 1}]))
    audio = model_spec_for(model.name, None).fields["audio_token_id"]
    assert not model.logits([1, 2, 3])[:, audio].any()
