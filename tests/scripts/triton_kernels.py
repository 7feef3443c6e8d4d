"""Run on the virtual GPU by pytest, as a GPU-only test would be."""

import pytest
import torch
import triton
import triton.language as tl

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def index_arithmetic(left, right, out, count, literal, WIDTH: tl.constexpr):
    lanes = tl.arange(0, WIDTH)
    a = tl.load(left + lanes, mask=lanes < count, other=-3)
    b = tl.load(right + lanes)
    first = tl.load(right)
    tl.store(out + lanes, a * b + 7 - first)
    tl.store(out + WIDTH + lanes, 5 - (a & 12) * literal, mask=a >= b)
    tl.store(out + 2 * WIDTH + lanes, tl.sum((a[:, None] < b[None, :]).to(tl.int32), 1))
    tl.store(out + 3 * WIDTH + lanes + -1, first, mask=lanes == 1)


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
    lanes = tl.arange(0, WIDTH)
    total = tl.load(values + lanes)
    for turn in range(repeats):
        total += turn.to(tl.bfloat16)
    tl.store(out + lanes, total * total)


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
    lanes = tl.arange(0, WIDTH)
    tl.store(out + lanes, tl.randint(seed, lanes * 77))
    zero = tl.zeros((WIDTH,), tl.uint32)
    high, low = zero + (seed >> 32).to(tl.uint32), zero + seed.to(tl.uint32)
    # By its exported name, this is Triton's own function, with no short cut.
    expected, _, _, _ = tl.philox_impl((lanes * 77).to(tl.uint32), zero, zero, zero, low, high)
    tl.store(out + WIDTH + lanes, expected)


def test_random_bits_are_tritons_own():
    out = torch.zeros(2, 8, dtype=torch.int64, device="cuda")
    draw[(1,)](out, 2**45 + 12345, WIDTH=8)
    assert out[0].tolist() == out[1].tolist()
    assert len(out.unique()) == 8
