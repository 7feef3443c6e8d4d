"""Spreads a scan over local processes, or over a Ray cluster."""

import ctypes
import functools
import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from ..errors import InputError
from ..formats.audit_results import Scanned
from ..saved_files.scan import scan_file

_PR_SET_PDEATHSIG = 1


def _scan_batch(batch: list[str], quick: bool) -> list[Scanned]:
    return [scan_file(path, quick) for path in batch]


def _batches(paths: list[str], workers: int) -> list[list[str]]:
    size = min(max(len(paths) // (8 * workers), 1), 16)
    return [paths[start : start + size] for start in range(0, len(paths), size)]


def _leave_signals_to_parent() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _scan_in_pool(batches: list[list[str]], quick: bool, workers: int) -> Iterator[Scanned]:
    # Not forked: a copy of the journal's lock must not outlive the controller.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _leave_signals_to_parent) as pool:
        try:
            # Not through a list of its own, which would keep every result alive.
            for future in as_completed(pool.submit(_scan_batch, batch, quick) for batch in batches):
                yield from future.result()
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise


def scan_locally(paths: list[str], quick: bool, workers: int) -> Iterator[Scanned]:
    """If a worker dies, the rest go on one at a time until the file that kills one is known."""
    waiting = dict.fromkeys(paths)
    in_order = False
    while waiting:
        batches = [[path] for path in waiting] if in_order else _batches([*waiting], workers)
        try:
            for scanned in _scan_in_pool(batches, quick, 1 if in_order else workers):
                del waiting[scanned.path]
                yield scanned
        except BrokenProcessPool:
            if in_order:
                fatal = Scanned(next(iter(waiting)), unjudged="the process that read it died")
                del waiting[fatal.path]
                yield fatal
            in_order = not in_order


def scan_on_ray(paths: list[str], quick: bool, address: str) -> Iterator[Scanned]:
    """Every node needs ehs-repro installed, and the corpus at the same path."""
    if address == "local":  # Ray would start a cluster, which dials cloud metadata addresses.
        raise InputError("--ray takes a running cluster's address; leave it out to scan locally.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray; install ehs-repro with its `ray` extra.") from error
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}") from error
    try:
        given = {str(Path(path).absolute()): path for path in paths}
        scan = functools.partial(ray.remote(_scan_batch).remote, quick=quick)
        batches = _batches([*given], int(ray.cluster_resources().get("CPU", 1)))
        pending = {scan(batch): batch for batch in batches}
        while pending:
            (ready,), _ = ray.wait([*pending][:1000])
            batch = pending.pop(ready)
            try:
                results = ray.get(ready)
            except ray.exceptions.RayError:  # Ray has retried it already; find the file here.
                results = list(scan_locally(batch, quick, 1))
            for scanned in results:
                yield scanned.at(given[scanned.path])
    finally:
        ray.shutdown()
