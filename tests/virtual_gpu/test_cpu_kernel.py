"""`virtual_gpu.cpu_kernel`, which gives a user's operator a CPU implementation."""

import pytest
import torch

from ehs_repro import virtual_gpu

torch.library.define("users::doubled", "(Tensor values) -> Tensor")
torch.library.register_fake("users::doubled", torch.empty_like)


@virtual_gpu.cpu_kernel("users::doubled")
def doubled(values):
    assert values.is_cpu
    return values * 2


def test_result_is_a_cuda_tensor():
    result = torch.ops.users.doubled(torch.ones(2, device="cuda"))
    assert (result.is_cuda, result.tolist()) == (True, [2, 2])


def test_kernel_runs_on_each_graph_replay():
    values, graph = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = torch.ops.users.doubled(values)
    values.fill_(5)
    graph.replay()
    assert result.tolist() == [10, 10]


def test_an_operator_that_is_not_defined_is_refused():
    with pytest.raises(virtual_gpu.RenamedError, match="users::absent"):
        virtual_gpu.cpu_kernel("users::absent")(print)
