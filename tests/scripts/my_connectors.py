"""Example third-party connectors, which save with `torch.save`, and a reader for their files.

`Pickling` is correct. `Rolling` is faulty: it shifts every row by one position. `Outdated` reads an
attribute that vLLM does not have.
"""

import io
import threading
from pathlib import Path

import torch
from vllm.distributed.kv_transfer.kv_connector.v1 import example_hidden_states_connector as example

_written = threading.Condition()


class Pickling(example.ExampleHiddenStatesConnector):
    def prepare(self, states):
        return states

    def _write_tensors(self, tensors, event, filename, lock_fd):
        with _written:
            torch.save((self.prepare(tensors["hidden_states"]), tensors["token_ids"]), filename)
            _written.notify_all()


class Rolling(Pickling):
    def prepare(self, states):
        return states.roll(1, dims=0)


class Outdated(Pickling):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.size = kv_cache_config.renamed_long_ago


def read_hidden_states(request_id, kv_transfer_params, storage):
    path = Path(kv_transfer_params["hidden_states_path"])
    with _written:
        _written.wait_for(path.exists, timeout=30)
        states, tokens = torch.load(io.BytesIO(path.read_bytes()))
    return {"hidden_states": states, "token_ids": tokens}
