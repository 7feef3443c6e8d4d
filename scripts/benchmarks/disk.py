"""Benchmarks of the time and disk space needed to install vLLM, starting from empty caches."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from ehs_repro.installations.environments import GIGABYTE, disk_usage

from .timing import EHS_REPRO, OLD, ROOT, Rows, run, seconds

_SAME_TORCH = "0.23.0"  # This release needs the same torch version as OLD.
_BISECT = ("bisect", "graph-current", "--bad", OLD, "--good", "0.27.1")


@contextmanager
def _empty_caches(folder: Path) -> Iterator[Path]:
    """Keep the caches of ehs-repro and uv in a new folder, and delete the folder on exit.

    pip's cache is turned off meanwhile.
    """
    caches = {name: str(folder / name) for name in ("EHS_REPRO_CACHE", "UV_CACHE_DIR")}
    folder.mkdir()
    with mock.patch.dict(os.environ, caches, PIP_NO_CACHE_DIR="1"):
        yield folder
    shutil.rmtree(folder)


def _size(count: int) -> str:
    return f"{count / GIGABYTE:.1f} GB"


def _peak_disk_use(folder: Path, *command: object) -> int:
    """Run a command, and return the most bytes that it used at once on the disk of `folder`.

    This polls the disk's free space, because walking the folder would miss short-lived files.
    """
    least_free = before = shutil.disk_usage(folder).free
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least_free = min(least_free, shutil.disk_usage(folder).free)
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} exited with status {process.returncode}.")
    return before - least_free


def measure_start(scratch: Path) -> Rows:
    """Measure the time and disk space for one case in a new clone, without and with `--full`."""
    yield ["Install", "Time from a fresh clone to the first verdict", "Disk"]
    times = []
    for name, flags in (("Default, without GPU libraries", ()), ("`--full`", ("--full",))):
        with _empty_caches(scratch / "start") as folder:
            run("git", "clone", ROOT, folder / "clone")
            times.append(seconds(folder / "clone/scripts/run", "case", "eager", *flags))
            yield [name, f"{times[-1]:.0f} s", _size(disk_usage([folder]))]
    yield ["Ratio", f"{times[0] / times[1]:.2f}", ""]


def measure_environments(scratch: Path) -> Rows:
    """Measure the disk space for one vLLM release, for a second release, and for a `bisect`."""
    yield ["Measure", "Disk, including uv's cache"]
    with _empty_caches(scratch / "two") as folder:
        sizes = []
        for release in (OLD, _SAME_TORCH):
            run(EHS_REPRO, "case", "eager", "--vllm", release)
            sizes.append(disk_usage([folder]))
    yield [f"vLLM {OLD}", _size(sizes[0])]
    yield [f"Added by vLLM {_SAME_TORCH}, which uses the same torch", _size(sizes[1] - sizes[0])]
    with _empty_caches(scratch / "bisect") as folder:
        peak = _peak_disk_use(folder, EHS_REPRO, *_BISECT)
        yield [f"`{' '.join(_BISECT)}`, at its peak", _size(peak)]
