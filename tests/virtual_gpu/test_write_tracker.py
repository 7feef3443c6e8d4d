"""The cache write tracker, allocation lookup, and the stamped test model on the virtual GPU."""

import pytest
import torch

from ehs_repro.virtual_gpu.cuda import memory
from ehs_repro.worker.models import stamps
from ehs_repro.worker.observers.write_tracker import WriteTracker


def on_device(*numbers):
    return torch.tensor(numbers, device="cuda")


WRITES = {
    "repeated index": (
        lambda cache, row: cache.index_put_((on_device(0, 0, 1), on_device(1, 1, 2)), row),
        {1: 2, 6: 1},
    ),
    "assignment": (
        lambda cache, row: cache.__setitem__((on_device(2), on_device(3)), row),
        {11: 1},
    ),
    "index_copy_": (
        lambda cache, row: cache.flatten(0, 1).index_copy_(0, on_device(5), row[None]),
        {5: 1},
    ),
    "copy": (lambda cache, row: cache[1, 0].copy_(row), {4: 1}),
    "copy of a number": (lambda cache, row: torch.ops.aten.copy_.default(cache[1, 1], 2), {5: 1}),
    "fill": (lambda cache, row: cache[0, 2:].fill_(1), {2: 1, 3: 1}),
    "zero": (lambda cache, row: cache[2, 0].zero_(), {8: 1}),
    "elsewhere": (lambda cache, row: cache.clone()[0, 0].copy_(row), {}),
}


@pytest.mark.parametrize("name", WRITES)
def test_the_tracker_counts_the_rows_that_a_write_stores(name):
    write, stored = WRITES[name]
    cache, row = torch.zeros(3, 4, 2, 8, device="cuda"), torch.ones(2, 8, device="cuda")
    tracker = WriteTracker(cache)
    with tracker:
        write(cache, row)
    write(cache, row)
    assert tracker.take()[0] == stored


def test_an_address_belongs_to_the_outermost_allocation_that_holds_it():
    outer = torch.zeros(256, dtype=torch.uint8, pin_memory=True)
    inner = memory.on_device(torch.from_numpy(outer.numpy()[64:128]))
    start = outer.data_ptr()
    assert inner.data_ptr() == start + 64
    for offset in (0, 1, 65, 128, 255):
        assert memory.allocation_at(start + offset).data_ptr() == start
    beyond = memory.allocation_at(start + 256)
    assert beyond is None or beyond.data_ptr() == start + 256


def test_stamped_rows_are_the_same_on_host_and_device():
    def stamped(device):
        tokens, positions = (torch.arange(start, start + 40, device=device) for start in (9, 16370))
        features = stamps.features(tokens, positions)
        context = stamps.context_from_means(features / 3, positions % 50)
        rows = stamps.stamped_rows(tokens, positions, context, torch.tensor([0, 7], device=device))
        final = stamps.final_rows(tokens, positions)
        return features, rows, final, stamps.tokens_in(final), stamps.logits(final, echoes=False)

    for host_view, on_the_device in zip(stamped("cpu"), stamped("cuda"), strict=True):
        assert on_the_device.is_cuda
        assert torch.equal(host_view, on_the_device.cpu())


def test_overlapping_copy_is_refused():
    numbers = on_device(1, 2, 3, 4)
    with pytest.raises(RuntimeError, match="single memory location"):
        numbers[1:].copy_(numbers[:-1])
    numbers[2:].copy_(numbers[:2])
    assert numbers.tolist() == [1, 2, 1, 2]
