"""A patch: each launch runs the fast way and, from the same memory, one program at a time.

It raises unless both leave the same values, and in lockstep touch the same addresses. The test
sets COMPARED.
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


def observed(play):
    """The addresses that the race checker is told of, what was stored, and how to undo that."""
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
        play()
    told = {
        (address, width, writes)
        for (_, width, writes), parts in touched.items()
        for address in np.unique(np.concatenate(parts, None)).tolist()
    }
    left = {kind: read(np.unique(np.concatenate(parts)), kind) for kind, parts in stored.items()}
    return told, {kind: values for kind, values in left.items() if len(values)}, stores


def bytes_of(allocation):
    view = torch.empty(0, dtype=torch.uint8, device="cpu")
    storage = allocation()
    return view if storage is None or len(storage) > 1 << 20 else view.set_(storage)


def note(name):
    with Path(globals()["COMPARED"]).open("a") as names:
        print(name, file=names)


def are_alike(ours, theirs):
    """Floats may be summed in another order."""
    if ours.dtype == np.uint16:  # The bits of a bfloat16.
        ours, theirs = ((each.astype(np.uint32) << 16).view(np.float32) for each in (ours, theirs))
        share = 2**-7
    elif ours.dtype.kind == "f":
        share = 2**-10 if ours.itemsize == 2 else 1e-5
    else:
        return np.array_equal(ours, theirs)
    largest = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    return np.allclose(ours, theirs, 0, share * largest, equal_nan=True)


@around(running, "run")
def both_ways(run, name, program, places):
    if len(places) < 3 or name in running._unsupported_kernels:
        return run(name, program, places)
    told, left, stores = observed(lambda: run(name, program, places))
    if (
        name in running._unsupported_kernels
    ):  # It may have updated memory by other means than a store.
        return None
    for store in reversed(stores):
        raw.store(*store)
    rightly_told, rightly_left, _ = observed(lambda: running.one_by_one(program, places))
    assert told == rightly_told, (name, len(told), len(rightly_told), min(told ^ rightly_told))
    assert all(are_alike(left[kind], rightly_left[kind]) for kind in rightly_left), name
    note(f"lockstep:{name}")


@around(launcher, "run_grid")
def also_interpreted(run_grid, function, arguments, grid, reach, is_cooperative):
    def play():
        run_grid(function, arguments, grid, reach, is_cooperative)

    if is_cooperative or not launcher._direct_version(function, arguments, np.prod(grid)):
        return play()
    # Its arguments need not be all that it writes to.
    memory_before = [
        (each, each.clone()) for each in map(bytes_of, list(memory._reachable.values()))
    ]
    with mock.patch.object(launcher, "_MOST_DIRECT_PROGRAMS", 0):
        play()
    rightly_left = [now.clone() for now, _ in memory_before]
    for now, before in memory_before:
        now.copy_(before)
    play()
    for (now, _), right in zip(memory_before, rightly_left, strict=True):
        assert torch.equal(now, right), reach.name
    note(f"direct:{reach.name}")
