"""Scans files in parallel, in local processes or on a Ray cluster."""

import ctypes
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
    """Make a pool process ignore Ctrl-C, which its parent handles, and die when its parent dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _scan_in_pool(batches: list[list[str]], quick: bool, workers: int) -> Iterator[Scanned]:
    # A forked process would inherit the journal's lock, and could still hold it after the
    # controller has exited.
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, _leave_signals_to_parent) as pool:
        try:
            # The futures are passed as a generator, because a list of them would keep every result
            # in memory.
            for future in as_completed(pool.submit(_scan_batch, batch, quick) for batch in batches):
                yield from future.result()
        except BaseException:
            for process in multiprocessing.active_children():
                process.kill()
            raise


def scan_locally(paths: list[str], quick: bool, workers: int) -> Iterator[Scanned]:
    """Scan the files in a pool of processes, and yield each result when it is ready.

    With `quick`, the hidden states' values are not read. If a process dies, the remaining files are
    scanned one at a time until a process dies again. The file that it was reading is reported as
    impossible to check, and the parallel scan then continues.
    """
    waiting = dict.fromkeys(paths)
    one_at_a_time = False
    while waiting:
        batches = [[path] for path in waiting] if one_at_a_time else _batches([*waiting], workers)
        try:
            for scanned in _scan_in_pool(batches, quick, 1 if one_at_a_time else workers):
                del waiting[scanned.path]
                yield scanned
        except BrokenProcessPool:
            if one_at_a_time:
                fatal = Scanned(
                    next(iter(waiting)), unjudged="the process that was reading it died"
                )
                del waiting[fatal.path]
                yield fatal
            one_at_a_time = not one_at_a_time


def scan_on_ray(paths: list[str], quick: bool, address: str) -> Iterator[Scanned]:
    """Scan the files on a running Ray cluster, and yield each result when it is ready.

    With `quick`, the hidden states' values are not read. Every node needs ehs-repro installed, and
    must see the files at the same paths.
    """
    # For "local", Ray would start a new cluster, which contacts cloud metadata addresses.
    if address == "local":
        raise InputError("--ray takes a running cluster's address; leave it out to scan locally.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError as error:
        raise InputError("--ray needs Ray; install ehs-repro with its `ray` extra.") from error
    try:
        ray.init(address, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address}. Check the address, or leave out --ray to scan "
            f"locally. Ray reported: {error}"
        ) from error
    try:
        given = {str(Path(path).absolute()): path for path in paths}
        scan = ray.remote(_scan_batch)
        batches = _batches([*given], int(ray.cluster_resources().get("CPU", 1)))
        pending = {scan.remote(batch, quick=quick): batch for batch in batches}
        while pending:
            (ready,), _ = ray.wait([*pending][:1000])
            batch = pending.pop(ready)
            try:
                results = ray.get(ready)
            except ray.exceptions.RayError:
                # Ray has already retried the batch. Scan it locally to find the file that fails.
                results = list(scan_locally(batch, quick, 1))
            for scanned in results:
                yield scanned.with_path(given[scanned.path])
    finally:
        ray.shutdown()
