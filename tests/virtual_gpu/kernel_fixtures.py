"""Fixtures and inputs for the tests of kernels. Test modules import them by name."""

import pytest
import torch
from vllm.config import VllmConfig, set_current_vllm_config

ROUNDING = {"atol": 0.02, "rtol": 0.02}


@pytest.fixture(autouse=True)
def on_the_device():
    torch.manual_seed(0)
    with set_current_vllm_config(VllmConfig()), torch.device("cuda"):
        yield


@pytest.fixture(params=["eager", "graph"])
def run(request):
    """A function that runs `work` eagerly, or captures it in a CUDA graph and replays it.

    The given input tensors are zero during capture, and get their values back before the replay.
    """

    def in_a_graph(work, *inputs):
        values = [tensor.clone() for tensor in inputs]
        for tensor in inputs:
            tensor.zero_()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = work()
        for tensor, value in zip(inputs, values, strict=True):
            assert not tensor.view(torch.uint8).any(), "the capture ran the kernel"
            tensor.copy_(value)
        graph.replay()
        return result

    return in_a_graph if request.param == "graph" else lambda work, *inputs: work()


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def int32s(*values):
    return torch.tensor(values, dtype=torch.int32)
