"""The results of Triton kernels on the virtual GPU. The tests should pass on a real GPU too."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def index_arithmetic(left, right, out, count, literal, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    a = tl.load(left + indices, mask=indices < count, other=-3)
    b = tl.load(right + indices)
    first = tl.load(right)
    tl.store(out + indices, a * b + 7 - first)
    tl.store(out + WIDTH + indices, 5 - (a & 12) * literal, mask=a >= b)
    tl.store(out + 2 * WIDTH + indices, tl.sum((a[:, None] < b[None, :]).to(tl.int32), 1))
    tl.store(out + 3 * WIDTH + indices + -1, first, mask=indices == 1)


@pytest.mark.parametrize("left_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("right_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("seed", range(5))
def test_index_arithmetic_matches_torch_in_value_and_overflow(left_type, right_type, seed):
    torch.manual_seed(seed)
    left = torch.randint(-(2**20), 2**20, (8,), dtype=left_type, device="cuda")
    right = torch.randint(-(2**20), 2**20, (8,), dtype=right_type, device="cuda")
    out = torch.zeros(4, 8, dtype=torch.int64, device="cuda")
    index_arithmetic[(1,)](left, right, out, 6, 2**29, WIDTH=8)
    left[6:] = -3
    assert out[0].tolist() == (left * right + 7 - right[0]).tolist()
    assert out[1].tolist() == torch.where(left >= right, 5 - (left & 12) * 2**29, 0).tolist()
    assert out[2].tolist() == (left[:, None] < right).sum(1).tolist()
    assert out[3].tolist() == [right[0], *[0] * 7]


@triton.jit
def accumulate(values, out, repeats, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    total = tl.load(values + indices)
    for turn in range(repeats):
        total += turn.to(tl.bfloat16)
    tl.store(out + indices, total * total)


def test_bfloat16_loop_variables_and_replay():
    values = torch.zeros(4, dtype=torch.bfloat16, device="cuda")
    out = torch.zeros_like(values)
    accumulate[(1,)](values, out, 3, WIDTH=4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        accumulate[(1,)](values, out, 3, WIDTH=4)
    values.copy_(torch.tensor([-1.5, 0.25, 7, 100]))
    assert out.tolist() == [9] * 4
    graph.replay()
    assert torch.equal(out, (values + 3) ** 2)


@triton.jit
def draw(out, seed, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    tl.store(out + indices, tl.randint(seed, indices * 77))
    zero = tl.zeros((WIDTH,), tl.uint32)
    high, low = zero + (seed >> 32).to(tl.uint32), zero + seed.to(tl.uint32)
    # `tl.philox_impl` is Triton's original function, which the fast path does not replace.
    expected, _, _, _ = tl.philox_impl((indices * 77).to(tl.uint32), zero, zero, zero, low, high)
    tl.store(out + WIDTH + indices, expected)


def test_random_bits_match_tritons_philox():
    out = torch.zeros(2, 8, dtype=torch.int64, device="cuda")
    draw[(1,)](out, 2**45 + 12345, WIDTH=8)
    assert out[0].tolist() == out[1].tolist()
    assert len(out.unique()) == 8


def cuda_tensor(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="cuda")


@triton.jit
def loop_types(start, out, narrow, wide: tl.int64):
    first = tl.load(start)
    for i in range(first, first + 1):
        tl.store(out, i * 1048576)
    for j in tl.range(0, first + 1, first):
        tl.store(out + 1, j * 1048576)
    for k in range(narrow, narrow + 1):
        tl.store(out + 2, k * 1048576)
    tl.store(out + 3, wide * 1048576)


def test_loop_variables_and_arguments_are_as_wide_as_when_compiled():
    loop_types[(1,)](cuda_tensor(5000), out := cuda_tensor(0, 0, 0, 0), 5000, 5000)
    assert out.tolist() == [5000 << 20, 5000 << 20, (5000 << 20) % 2**32, 5000 << 20]


@triton.jit
def narrow_arithmetic(left, right, out, factor, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    a, b = tl.load(left + indices), tl.load(right + indices)
    tl.store(out + indices, -a)
    tl.store(out + WIDTH + indices, a + b)
    tl.store(out + 2 * WIDTH + indices, a * b)
    tl.store(out + 3 * WIDTH + indices, tl.where(a < b, tl.abs(a), tl.maximum(a, b)))
    tl.store(out + 4 * WIDTH + indices, tl.fma(a, b, b))
    tl.store(out + 5 * WIDTH + indices, tl.clamp(a, -tl.abs(b), tl.abs(b)))
    tl.store(out + 6 * WIDTH + indices, a.to(tl.int32).to(a.dtype))
    tl.store(out + 7 * WIDTH + indices, a * factor)
    tl.store(out + 8 * WIDTH + indices, tl.cumsum(a, 0))
    tl.store(out + 9 * WIDTH, tl.sum(a))
    tl.store(out + 9 * WIDTH + 1, tl.min(a))
    tl.store(out + 9 * WIDTH + 2, tl.max(a))
    tl.store(out + 9 * WIDTH + 3, tl.argmin(a, 0))
    tl.atomic_add(right + indices, a)


@pytest.mark.parametrize("seed", range(20))
def test_bfloat16_matches_torch(seed):
    torch.manual_seed(seed)
    # Use multiples of 1/8, so that a sum is exact in any order.
    a = (torch.randperm(61)[:8] - 30).div(8).bfloat16().cuda()
    b = (torch.randn(8) * 5).bfloat16().cuda()
    out, added = torch.zeros(10, 8, device="cuda"), b.clone()
    narrow_arithmetic[(1,)](a, added, out, 1.001, WIDTH=8)
    fused = (a.float() * b.float() + b.float()).bfloat16()
    chosen, clamped = torch.where(a < b, a.abs(), a.maximum(b)), a.clamp(-b.abs(), b.abs())
    rows = (-a, a + b, a * b, chosen, fused, clamped, a.trunc(), a.float() * 1.001, a.cumsum(0))
    assert out[:9].tolist() == [row.tolist() for row in rows]
    assert out[9, :4].tolist() == [x.item() for x in (a.sum(), a.min(), a.max(), a.argmin())]
    assert torch.equal(added, a + b)


@triton.jit
def convert(source, destination, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    tl.store(destination + indices, tl.load(source + indices).to(destination.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrowing_rounds_to_nearest_even_and_widening_is_exact(dtype):
    torch.manual_seed(0)
    values = torch.cat([torch.randn(512) * 50, torch.arange(-256, 256) / 2]).cuda()
    narrow, wide = torch.empty_like(values, dtype=dtype), torch.empty_like(values)
    convert[(1,)](values, narrow, 1024)
    convert[(1,)](narrow, wide, 1024)
    assert wide.tolist() == values.to(dtype).float().tolist()


@triton.jit
def call_libdevice(values, out, WIDTH: tl.constexpr):
    indices = tl.arange(0, WIDTH)
    x = tl.load(values + indices)
    tl.store(out + indices, libdevice.tanh(x))
    tl.store(out + WIDTH + indices, libdevice.log1p(libdevice.fast_expf(x)))
    tl.store(out + 2 * WIDTH + indices, libdevice.erf(x))
    tl.store(out + 3 * WIDTH + indices, libdevice.round(x))
    tl.store(out + 4 * WIDTH + indices, libdevice.popc(indices - 1))


def test_libdevice():
    x, out = cuda_tensor(-2.5, -0.25, 0.5, 1.5), torch.empty(5, 4, device="cuda")
    call_libdevice[(1,)](x, out, 4)
    torch.testing.assert_close(out[:3], torch.stack([x.tanh(), x.exp().log1p(), x.erf()]))
    assert out[3:].tolist() == [[-3, 0, 1, 2], [32, 0, 1, 1]]


def test_grid_and_arguments_are_fixed_at_capture():
    first, second, out = cuda_tensor(1.0), cuda_tensor(2.0), cuda_tensor(0.0)

    def grid(arguments):
        assert arguments["source"] is first
        arguments["source"] = second
        return (1,)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        convert[grid](first, out, 1)
    kept_alive, second.data = second.data, cuda_tensor(9.0)
    graph.replay()
    assert out.item() in (first.item(), kept_alive.item())


def test_kernel_accepts_pinned_but_not_pageable_host_memory():
    convert[(1,)](torch.ones(1, pin_memory=True), out := cuda_tensor(0.0), 1)
    assert out.item() == 1
    with pytest.raises(ValueError, match="cpu tensor"):
        convert[(1,)](torch.ones(1), out, 1)
