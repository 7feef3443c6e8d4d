"""The main part of a standalone bug reproduction script.

It saves a small model, runs vLLM on it, and compares the saved hidden states with Transformers'.
"""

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


def build_and_save_model(folder: str) -> Any:
    """Build a small model with seeded random weights, save it in `folder`, and return it."""
    torch.manual_seed(0)
    model_class = getattr(transformers, REFERENCE)
    model = model_class(model_class.config_class.from_dict(CONFIG)).eval().requires_grad_(False)
    model.save_pretrained(folder)
    if not ENGINE["skip_tokenizer_init"]:
        tokenizer = Tokenizer(models.WordLevel({f"t{n}x": n for n in range(1024)}, "t0x"))
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return model


def expected_states(model: Any, tokens: list[int]) -> torch.Tensor:
    """Return the hidden states from Transformers, with shape [tokens, layers, hidden_size].

    vLLM saves the last layer's output before the final norm, so a hook captures that value.
    """
    final = []
    with model.get_decoder().norm.register_forward_pre_hook(lambda _, args: final.append(args[0])):
        states = model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
    return torch.stack([[*states[:-1], *final][layer][0] for layer in sorted(LAYERS)], dim=1)


def find_problems(model: Any, replies: dict[str, Any], out: Path) -> Iterator[str]:
    """Yield a message for each reply that lacks a file path, and for each wrong saved file.

    A file is wrong if it does not have one row per token, or if a saved vector differs from
    Transformers' by more than 10% of its norm.
    """
    for name, reply in replies.items():
        paths = set(re.findall(r"[^'\"]+[.]safetensors", str(reply)))
        wanted = REQUESTS[name].get("n", 1) * len(REQUESTS[name].get("prompts", ["one"]))
        if len(paths) < wanted:
            yield f"the reply to request {name} has {len(paths)} file paths instead of {wanted}"
    # Give the connector's writer thread time to finish.
    time.sleep(1)
    for path in sorted(out.glob("*.safetensors")):
        saved = load_file(path)
        states, tokens = saved["hidden_states"].float(), saved["token_ids"].tolist()
        if not tokens:
            # vLLM saves no token ids for a prompt that was given as embeddings.
            tokens = next((r["prompt"] for r in REQUESTS.values() if r.get("prompt_embeds")), [])
        if len(states) != len(tokens) or not tokens:
            yield f"{path.name} has {len(states)} rows for {len(tokens)} tokens"
            continue
        reference = expected_states(model, tokens)
        close = (states - reference).norm(dim=2) <= 0.1 * reference.norm(dim=2)
        if rows := (~close).any(dim=1).nonzero().flatten().tolist():
            yield f"{path.name}: hidden states differ from Transformers' by over 10% in rows {rows}"


if __name__ == "__main__":
    os.environ.update(VARIABLES)
    ENGINE["model"] = folder = tempfile.mkdtemp()
    model, out = build_and_save_model(folder), Path(folder, "out")
    ENGINE["kv_transfer_config"]["kv_connector_extra_config"] = {"shared_storage_path": str(out)}
    found = [f"WRONG: {problem}" for problem in find_problems(model, run(model), out)]
    print("\n".join(found) or "OK: the saved hidden states match Transformers.")
    sys.exit(bool(found))
