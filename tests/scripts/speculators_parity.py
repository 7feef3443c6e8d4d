"""Compare the harness's reference drafters with the implementations in speculators.

The script has speculators save six random drafters in the folder given as its argument. It prints
the relative error of the harness's logits for each one, as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import load_file
from speculators.models.dflash import DFlashDraftModel
from speculators.models.dspark import DSparkDraftModel
from speculators.models.eagle3 import Eagle3DraftModel
from speculators.train.cli import create_transformer_layer_config
from transformers import LlamaConfig, LlamaForCausalLM

from ehs_repro.worker.drafters.trained import DFlash, DSpark, Eagle3

WIDTH, VOCABULARY, DRAFT_VOCABULARY, IDS, STEPS, ROWS = 64, 1024, 64, [1, 3, 6], 3, 12
folder = Path(sys.argv[1])
torch.compiler.set_stance("force_eager")
torch.set_grad_enabled(False)
torch.manual_seed(0)
states, tokens = torch.randn(ROWS + 8, 3 * WIDTH), torch.randint(VOCABULARY, (ROWS + 8,))
anchored, drafts = tokens[: ROWS + 1].tolist(), tokens[ROWS + 1 : ROWS + 1 + STEPS].tolist()


def randomize_and_save(model, name):
    for weight in model.parameters():
        noise = torch.randn_like(weight)
        weight.copy_(noise / weight.shape[-1] ** 0.5 if weight.dim() == 2 else 1 + noise / 3)
    model.save_pretrained(folder / name)
    return model.eval()


def save_drafter(kind, name, layers, body, full_layers, **options):
    config = create_transformer_layer_config(target_model, layers, body, "silu", 2048, full_layers)
    config._attn_implementation = "eager"
    kept = torch.randperm(VOCABULARY)[:DRAFT_VOCABULARY].sort().values
    t2d = torch.zeros(VOCABULARY, dtype=torch.bool).index_fill(0, kept, True)
    options |= {
        "verifier_name_or_path": target_model,
        "draft_vocab_size": DRAFT_VOCABULARY,
        "draft_attn_impl": "eager",
    }
    model = kind.from_training_args(
        config, t2d, kept - torch.arange(DRAFT_VOCABULARY), target_layer_ids=IDS, **options
    )
    return randomize_and_save(model.float(), name)


def eagle3_logits(model):
    steps = []
    model.lm_head.register_forward_hook(lambda *call: steps.append(call[2][0, ROWS - 1]))
    ids = tokens[None, 1:]
    model(states[None, :-1], ids, torch.zeros_like(ids), ttt_steps=STEPS)
    return torch.stack(steps)


def dflash_logits(model):
    ids = tokens[None]
    only_anchor = (torch.arange(ids.shape[1]) >= ROWS)[None]
    vars(sys.modules[type(model).__module__])["select_anchors"] = lambda *_: (
        torch.tensor([ROWS]),
        torch.tensor([True]),
    )
    final = states[None, :, :WIDTH]
    inputs = (states[None], ids, only_anchor, final, torch.zeros_like(ids))
    _, logits, *_ = model._backbone_forward(*inputs, max_anchors=1)
    if isinstance(model, DSparkDraftModel):
        biases = []
        model.markov_head.markov_w2.register_forward_hook(lambda *call: biases.append(call[2]))
        vars(sys.modules[type(model).__module__])["compute_metrics"] = lambda *_, **__: (0, {})
        model(*inputs, max_anchors=1)
        logits = logits + biases[0]
    return logits[0, -STEPS:]


def relative_error(kind, name, model, expected):
    config = json.loads((folder / name / "config.json").read_text())
    weights = {"embed_tokens.weight": model.embed_tokens.weight}
    weights |= load_file(folder / name / "model.safetensors")
    names = set(weights)
    actual = kind(config, torch.float32, weights).logits(states[:ROWS], anchored, drafts)
    assert set(weights) == names, "our model has a weight that the checkpoint lacks"
    return float((actual[:, model.t2d] - expected).norm() / expected.norm())


sizes = {"hidden_size": WIDTH, "intermediate_size": 96, "num_attention_heads": 2, "head_dim": 32}
config = LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=8, num_key_value_heads=1, **sizes)
randomize_and_save(LlamaForCausalLM(config), "target")
target_model, errors = str(folder / "target"), {}
for name, body, options in (
    (
        "eagle3",
        "llama",
        {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    ),
    ("eagle3-qwen3", "qwen3", {"norm_before_residual": False, "fc_norm": True}),
):
    model = save_drafter(
        Eagle3DraftModel, name, 1 + (body == "qwen3"), body, [], ttt_steps=STEPS, **options
    )
    errors[name] = relative_error(Eagle3, name, model, eagle3_logits(model))
for name, options in (
    ("dflash", {"block_size": STEPS + 1, "sliding_window_non_causal": False}),
    (
        "dflash-anchor",
        {"block_size": STEPS, "sliding_window_non_causal": True, "sample_from_anchor": True},
    ),
):
    model = save_drafter(DFlashDraftModel, name, 2, "qwen3", [1], mask_token_id=255, **options)
    errors[name] = relative_error(DFlash, name, model, dflash_logits(model))
    name = name.replace("dflash", "dspark")
    options = {"sample_from_anchor": False, "markov_rank": 8} | options
    model = save_drafter(DSparkDraftModel, name, 2, "qwen3", [1], mask_token_id=255, **options)
    errors[name] = relative_error(DSpark, name, model, dflash_logits(model))
print(json.dumps(errors))
