"""Readers for the connectors of speculators and TorchSpec.

Each one calls the trainer's own reading code, so that it returns what training would receive. The
arguments are those of any reader function, which docs/connectors.md describes.
"""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from ...process import mooncake_store

Sample = dict[str, torch.Tensor]
Reader = Callable[[str, dict[str, Any], Path], Sample | None]

_SECONDS_FOR_LAST_WRITES = 10


def _from_the_response(read: Reader) -> Reader:
    """Make a reader raise LookupError unless the response locates the request's own sample.

    A response has one `kv_transfer_params`, however many completions the request has. A trainer can
    therefore reach only one of their samples.
    """

    @functools.wraps(read)
    def checked(request_id: str, params: dict[str, Any], storage: Path) -> Sample | None:
        if not params:
            raise LookupError("the response does not say where they are")
        if "c" in request_id:  # Completions after the first are named like r3c1.
            raise LookupError("the response locates the sample of only one completion")
        return read(request_id, params, storage)

    return checked


@_from_the_response
def read_speculators_fp8(request_id: str, params: dict[str, Any], storage: Path) -> Sample | None:
    """Read and dequantize a file that speculators' FP8HiddenStatesConnector saved."""
    transfer = importlib.import_module("hs_connectors").FP8Transfer(storage)
    return transfer.get_generated(params)


@_from_the_response
def read_speculators_mooncake(
    request_id: str, params: dict[str, Any], storage: Path
) -> Sample | None:
    """Take the sample that speculators' Mooncake connector stored, and delete it from the store."""
    store = _speculators_store()
    try:
        sample = store.get_sample(params, timeout=_SECONDS_FOR_LAST_WRITES)
    except TimeoutError:
        return None
    store.delete_sample(params["handle"])
    return sample


@_from_the_response
def read_torchspec(request_id: str, params: dict[str, Any], storage: Path) -> Sample | None:
    """Take the sample that TorchSpec's connector stored, and delete it from the store."""
    store, key = _torchspec_store(), params["mooncake_key"]
    dtypes = {name: getattr(torch, dtype) for name, dtype in params["tensor_dtypes"].items()}
    stored = store.get(key, params["tensor_shapes"], dtypes, torch.device("cpu"))
    # The tensors are views of Mooncake's buffers, so they are copied before anything else is done.
    sample = {
        "hidden_states": by_layer(
            stored.hidden_states, stored.last_hidden_states, params["num_layers"]
        ),
        "token_ids": stored.input_ids_cpu,
    }
    store.remove_eagle3_tensors(key, has_last_hidden_states=True)
    return sample


def by_layer(inputs: torch.Tensor, last: torch.Tensor, layers: int) -> torch.Tensor:
    """Join TorchSpec's two tensors into a new one of shape [tokens, layers, hidden].

    `last` holds the last layer, and `inputs` the others side by side. With a single layer, both
    hold that one.
    """
    joined = torch.cat([inputs, last], dim=1).unflatten(1, (-1, last.shape[1]))
    return joined[:, :layers]


@functools.cache
def _speculators_store() -> Any:
    module = importlib.import_module("hs_connectors.mooncake_store")
    # A reader adds no memory to the store, so that no sample is placed in a reader's process.
    config = module.MooncakeStoreConfig(**mooncake_store.SETTINGS | {"global_segment_size": 0})
    return module.MooncakeHiddenStatesStore(config).setup()


@functools.cache
def _torchspec_store() -> Any:
    config = importlib.import_module("torchspec.config.mooncake_config").MooncakeConfig.from_env()
    config.global_segment_size = config.async_put_pool_size = 0
    module = importlib.import_module("torchspec.transfer.mooncake.eagle_store")
    store = module.EagleMooncakeStore(config)
    store.setup()
    return store
