"""A patch that compares the virtual GPU's fast ways of running a Triton kernel with the slow way.

A launch that uses a fast path (lockstep or direct) is also interpreted from the same memory. The
patch raises unless both runs leave the same values and, for lockstep, access the same addresses.
The test prepends `COMPARED = path`, the file that lists the kernels that were compared.
"""

from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from ehs_repro.virtual_gpu.cuda import memory
from ehs_repro.virtual_gpu.replacing import around
from ehs_repro.virtual_gpu.triton import bounds, launcher
from ehs_repro.virtual_gpu.triton.lockstep import running

raw = bounds.raw


def read(addresses, dtype):
    return raw.load(
        addresses, np.ones(len(addresses), bool), np.zeros(len(addresses), dtype), dtype
    )


def record_launch(launch):
    """Call `launch`, and return what it did to memory.

    The result is (accesses reported to the race checker, stored values by dtype, undo log).
    """
    stores, stored = [], defaultdict(list)

    def store(addresses, values, mask):
        used = addresses[np.asarray(mask, bool)]
        stores.append((used, read(used, values.dtype), np.ones(len(used), bool)))
        stored[values.dtype].append(used)
        raw.store(addresses, values, mask)

    recording = SimpleNamespace(**vars(raw) | {"store": store})
    with (
        mock.patch.object(bounds, "raw", recording),
        mock.patch.object(bounds.running, "touched", {}) as touched,
    ):
        launch()
    accesses = {
        (address, width, writes)
        for (_, width, writes), parts in touched.items()
        for address in np.unique(np.concatenate(parts, None)).tolist()
    }
    values_after = {
        kind: read(np.unique(np.concatenate(parts)), kind) for kind, parts in stored.items()
    }
    return accesses, {kind: values for kind, values in values_after.items() if len(values)}, stores


def bytes_of(allocation):
    """Return a weakly referenced storage as bytes, or an empty tensor if freed or over 1 MiB."""
    view = torch.empty(0, dtype=torch.uint8, device="cpu")
    storage = allocation()
    return view if storage is None or len(storage) > 1 << 20 else view.set_(storage)


def log_comparison(name):
    with Path(globals()["COMPARED"]).open("a") as names:
        print(name, file=names)


def are_close(actual, expected):
    """Compare two arrays, with a tolerance for floats, which may be summed in a different order."""
    if actual.dtype == np.uint16:  # The bits of a bfloat16.
        actual, expected = (
            (each.astype(np.uint32) << 16).view(np.float32) for each in (actual, expected)
        )
        tolerance = 2**-7
    elif actual.dtype.kind == "f":
        tolerance = 2**-10 if actual.itemsize == 2 else 1e-5
    else:
        return np.array_equal(actual, expected)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(actual, expected, 0, tolerance * largest, equal_nan=True)


@around(running, "run")
def compare_lockstep(run, name, program, places):
    if len(places) < 3 or name in running._unsupported_kernels:
        return run(name, program, places)
    accesses, values_after, stores = record_launch(lambda: run(name, program, places))
    if name in running._unsupported_kernels:
        # The kernel may have changed memory without a store, which cannot be undone here.
        return None
    for store in reversed(stores):
        raw.store(*store)
    expected_accesses, expected_values, _ = record_launch(
        lambda: running.one_by_one(program, places)
    )
    assert accesses == expected_accesses, (
        name,
        len(accesses),
        len(expected_accesses),
        min(accesses ^ expected_accesses),
    )
    assert all(are_close(values_after[kind], expected_values[kind]) for kind in expected_values), (
        name
    )
    log_comparison(f"lockstep:{name}")


@around(launcher, "run_grid")
def compare_direct(run_grid, function, arguments, grid, reach, is_cooperative):
    def launch():
        run_grid(function, arguments, grid, reach, is_cooperative)

    if is_cooperative or not launcher._direct_version(function, arguments, np.prod(grid)):
        return launch()
    # Snapshot all device memory, because a kernel can write to more than its arguments.
    memory_before = [
        (each, each.clone()) for each in map(bytes_of, list(memory._reachable.values()))
    ]
    with mock.patch.object(launcher, "_MOST_DIRECT_PROGRAMS", 0):
        launch()
    expected_values = [now.clone() for now, _ in memory_before]
    for now, before in memory_before:
        now.copy_(before)
    launch()
    for (now, _), expected in zip(memory_before, expected_values, strict=True):
        assert torch.equal(now, expected), reach.name
    log_comparison(f"direct:{reach.name}")
