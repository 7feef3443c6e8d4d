"""Helpers that run real vLLM servers on loopback under `ehs-repro exec`, and save small models."""

import contextlib
import json
import signal
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

import httpx2

from .helpers import COMMAND, wait_for

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VLLM_SERVE = ("-m", "vllm.entrypoints.cli.main", "serve")


def save_scaled_down_model(architecture, folder):
    """Save a small model of this architecture, and return its `vllm serve` arguments."""
    from ehs_repro.cases import Case
    from ehs_repro.worker.references.factory import model_for

    model = model_for(Case(model=architecture, requests=[{"prompt_len": 1}]))
    model.save(folder)
    save_tokenizer_of_bytes(folder)
    return [folder, "--dtype", str(model.dtype).removeprefix("torch.")]


def save_tokenizer_of_bytes(folder):
    """Save a byte-level tokenizer, which can encode any text."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    words = alphabet + [f"a{number}e" for number in range(len(alphabet), 1024)]
    inner = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    template = "{% for message in messages %}User: {{ message['content'] }}{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=inner, chat_template=template).save_pretrained(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    # Use a class name that Transformers 4 also recognises.
    path.write_text(json.dumps(settings | {"tokenizer_class": "PreTrainedTokenizerFast"}))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def extraction_flags(ids, states):
    """Return the `vllm serve` flags that save these layer ids into the folder `states`."""
    draft = {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}}
    speculation = {"method": "extract_hidden_states", "num_speculative_tokens": 1}
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": str(states)},
    }
    return [
        *("--speculative-config", json.dumps(speculation | {"draft_model_config": draft})),
        *("--kv-transfer-config", json.dumps(transfer)),
    ]


@dataclass
class Served:
    """A running server's URL, and the folder in which it saves hidden states."""

    url: str
    states: Path


@contextlib.contextmanager
def serving(folder, ids, *flags, options=(), port=None, program=VLLM_SERVE, start_method="fork"):
    """Run a vLLM server that extracts the layer `ids`, or nothing if `ids` is empty.

    `flags` go to the server, and `options` go to `ehs-repro exec`. `vllm serve` spawns its engine
    by default, but forking it saves a second import of vLLM.
    """
    options = (*options, "--env", f"VLLM_WORKER_MULTIPROC_METHOD={start_method}")
    served = Served(f"http://127.0.0.1:{(port := port or free_port())}", folder / "states")
    served.states.mkdir(parents=True, exist_ok=True)
    serve = [*program, *flags, "--host", "127.0.0.1"]
    serve += ["--port", port, *(extraction_flags(ids, served.states) if ids else [])]

    def is_up():
        assert process.poll() is None, (folder / "server.log").read_text()[-4000:]
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{served.url}/health").is_success

    with (folder / "server.log").open("w") as log:
        command = [*map(str, (*COMMAND, "exec", *options, "--", *serve))]
        process = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        wait_for(is_up, 900)
        yield served
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()
