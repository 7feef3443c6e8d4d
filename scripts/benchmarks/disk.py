"""What environments cost, from empty caches: in disk, and in time to a first verdict."""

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

_SAME_TORCH = "0.23.0"
_BISECT = ("bisect", "graph-current", "--bad", OLD, "--good", "0.27.1")


@contextmanager
def _empty_caches(folder: Path) -> Iterator[Path]:
    caches = {name: str(folder / name) for name in ("EHS_REPRO_CACHE", "UV_CACHE_DIR")}
    folder.mkdir()
    with mock.patch.dict(os.environ, caches, PIP_NO_CACHE_DIR="1"):
        yield folder
    shutil.rmtree(folder)


def _size(count: int) -> str:
    return f"{count / GIGABYTE:.1f} GB"


def _most_used(folder: Path, *command: object) -> int:
    """Read from the disk's free space, since a walk would miss what comes and goes."""
    least = before = shutil.disk_usage(folder).free
    with subprocess.Popen([*map(str, command)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            least = min(least, shutil.disk_usage(folder).free)
            time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} exited with {process.returncode}.")
    return before - least


def measure_start(scratch: Path) -> Rows:
    yield ["Install", "From a fresh clone to a verdict", "Disk"]
    times = []
    for name, flags in (("Slim", ()), ("`--full`", ("--full",))):
        with _empty_caches(scratch / "start") as folder:
            run("git", "clone", ROOT, folder / "clone")
            times.append(seconds(folder / "clone/scripts/run", "case", "eager", *flags))
            yield [name, f"{times[-1]:.0f} s", _size(disk_usage([folder]))]
    yield ["Ratio", f"{times[0] / times[1]:.2f}", ""]


def measure_environments(scratch: Path) -> Rows:
    yield ["Measure", "Disk, with uv's cache"]
    with _empty_caches(scratch / "two") as folder:
        sizes = []
        for release in (OLD, _SAME_TORCH):
            run(EHS_REPRO, "case", "eager", "--vllm", release)
            sizes.append(disk_usage([folder]))
    yield [OLD, _size(sizes[0])]
    yield [f"What {_SAME_TORCH}, with the same torch, adds", _size(sizes[1] - sizes[0])]
    with _empty_caches(scratch / "bisect") as folder:
        most = _most_used(folder, EHS_REPRO, *_BISECT)
        yield [f"`{' '.join(_BISECT)}`, at its most", _size(most)]
