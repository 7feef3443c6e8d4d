"""Pinning existing host memory, and the copies by raw address that offloading uses."""

import mmap

import pytest
import torch
from vllm import _custom_ops as ops
from vllm.utils.host_memory import pin_tensor, unpin_tensor
from vllm.v1.kv_offload.cpu.platforms.cuda import swap_blocks_batch as triton_swap_blocks_batch
from vllm.v1.simple_kv_offload.cuda_mem_ops import build_params, copy_blocks

from ehs_repro.virtual_gpu import IllegalAddressError

BLOCKS, SIZE = 32, 128
ORDER = [(7 * block + 3) % BLOCKS for block in range(BLOCKS)]


@pytest.fixture
def host():
    """A registered buffer of blocks, in which no two blocks are alike."""
    buffer = torch.frombuffer(mmap.mmap(-1, BLOCKS * SIZE), dtype=torch.int8).view(BLOCKS, SIZE)
    buffer.copy_(torch.arange(BLOCKS)[:, None] + torch.arange(SIZE) % 64)
    pin_tensor(buffer)
    yield buffer
    unpin_tensor(buffer)


def by_address(copy, source, destination, size=SIZE, **options):
    sources = torch.tensor([source[block].data_ptr() for block in ORDER])
    destinations = torch.tensor([row.data_ptr() for row in destination])
    copy(sources, destinations, torch.full([BLOCKS], size), **options)


def by_driver_call(source, destination):
    params = build_params({"": source}, {"": destination}, side := torch.cuda.Stream())
    side.wait_stream(torch.cuda.current_stream())
    copy_blocks(ORDER, list(range(BLOCKS)), params)
    side.synchronize()


COPIES = {
    "swap_blocks": lambda source, destination: ops.swap_blocks(
        source, destination, SIZE, torch.tensor([ORDER, range(BLOCKS)]).T
    ),
    "swap_blocks_batch": lambda *caches: by_address(ops.swap_blocks_batch, *caches),
    "triton": lambda *caches: by_address(triton_swap_blocks_batch, *caches, bytes_per_chunk=SIZE),
    "cuMemcpyBatchAsync": by_driver_call,
}


@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_blocks_are_copied_to_the_gpu_and_back(host, copy):
    before, device = host.clone(), torch.zeros_like(host, device="cuda")
    copy(host, device)
    assert torch.equal(device.cpu(), before[ORDER])
    copy(device, host)
    torch.cuda.synchronize()
    assert torch.equal(host, before[ORDER][ORDER])


def test_a_copy_past_the_end_of_an_allocation_is_refused(host):
    with pytest.raises(IllegalAddressError, match="past the end"):
        by_address(ops.swap_blocks_batch, host, host.cuda(), size=SIZE + 1)


def test_a_range_is_pinned_until_it_is_unregistered(host):
    cudart = torch.cuda.cudart()
    assert host[3].is_pinned()
    assert int(cudart.cudaHostRegister(host[3].data_ptr(), SIZE, 0)) == 712
    assert int(cudart.cudaHostUnregister(host[3].data_ptr())) == 713
    unpin_tensor(host)
    assert not host[3].is_pinned()
    pin_tensor(host)
