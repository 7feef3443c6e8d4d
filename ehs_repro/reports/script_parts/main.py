"""Saves a seeded model, runs vLLM on it, and compares the files with Transformers."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

from .offline import run
from .settings import CONFIG, ENGINE, LAYERS, REFERENCE, REQUESTS, VARIABLES


def saved_model(folder: str) -> Any:
    torch.manual_seed(0)
    kind = getattr(transformers, REFERENCE)
    model = kind(kind.config_class.from_dict(CONFIG)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    if not ENGINE["skip_tokenizer_init"]:
        words = Tokenizer(models.WordLevel({f"t{n}x": n for n in range(1024)}, "t0x"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return model


def expected(model: Any, tokens: list[int]) -> torch.Tensor:
    final = []
    with model.get_decoder().norm.register_forward_pre_hook(lambda _, args: final.append(args[0])):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack([[*states[:-1], *final][layer][0] for layer in sorted(LAYERS)], dim=1)


def problems(model: Any, replies: dict[str, Any], out: Path) -> Iterator[str]:
    for name, reply in replies.items():
        told = set(re.findall(r"[^'\"]+[.]safetensors", str(reply)))
        due = REQUESTS[name].get("n", 1) * len(REQUESTS[name].get("prompts", ["one"]))
        if len(told) < due:
            yield f"{name} was told {len(told)} of {due} paths"
    time.sleep(1)  # For the connector's writer.
    for path in sorted(out.glob("*.safetensors")):
        saved = load_file(path)
        states, tokens = saved["hidden_states"].float(), saved["token_ids"].tolist()
        if not tokens:  # Of a prompt of embeddings, vLLM knows none.
            tokens = next((r["prompt"] for r in REQUESTS.values() if r.get("prompt_embeds")), [])
        if len(states) != len(tokens) or not tokens:
            yield f"{path.name} has {len(states)} rows for {len(tokens)} tokens"
            continue
        right = expected(model, tokens)
        close = (states - right).norm(dim=2) <= 0.1 * right.norm(dim=2)
        if rows := (~close).any(dim=1).nonzero().flatten().tolist():
            yield f"{path.name} differs from Transformers in rows {rows}"


if __name__ == "__main__":
    os.environ.update(VARIABLES)
    ENGINE["model"] = folder = tempfile.mkdtemp()
    model, out = saved_model(folder), Path(folder, "out")
    ENGINE["kv_transfer_config"]["kv_connector_extra_config"] = {"shared_storage_path": str(out)}
    found = [f"WRONG: {problem}" for problem in problems(model, run(model), out)]
    print("\n".join(found) or "All is right.")
    sys.exit(bool(found))
