"""A scan against a plain read of the same files, and how far bfloat16 strays from float32."""

import argparse
import inspect
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .timing import EHS_REPRO, OLD, Rows, report, run, seconds

_FILES, _DAMAGED_FILES = 32, 100_000
_AS_PROBES_ARE = ("constant", "huge")  # The weightless models have such values on purpose.
_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
_WRITE_CORPUS = """
import sys, torch
from safetensors.torch import save_file
tensors = {"hidden_states": torch.randn(8192, 4, 4096).bfloat16(), "token_ids": torch.arange(8192)}
for path in sys.argv[1:]:
    save_file(tensors, path)
"""


def _read(path: Path) -> None:
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _evict(paths: list[Path]) -> None:
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_speed(scratch: Path) -> Rows:
    yield ["Files", "Plain read", "Scan", "Ratio", "Largest process"]
    paths = [scratch / f"hs_{number}.safetensors" for number in range(_FILES)]
    run(sys.executable, "-c", _WRITE_CORPUS, *paths)
    gigabytes = sum(path.stat().st_size for path in paths) / 1e9
    for name, prepare in (("On disk", _evict), ("In the page cache", lambda paths: None)):
        prepare(paths)
        started = time.perf_counter()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(_read, paths))
        plain = time.perf_counter() - started
        prepare(paths)
        started = time.perf_counter()
        scanning = subprocess.Popen([EHS_REPRO, "audit", scratch], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(scanning.pid, 0)
        scan = time.perf_counter() - started
        assert status == 0
        speeds = [f"{gigabytes / taken:.1f} GB/s" for taken in (plain, scan)]
        yield [name, *speeds, f"{plain / scan:.2f}", f"{usage.ru_maxrss >> 10} MB"]


def measure_limits(scratch: Path) -> Rows:
    import torch
    from safetensors.torch import save_file

    yield ["Corpus", "Time"]
    files = {"hs_0": torch.randn(640, 1, 64).repeat(1, 512, 1)}
    sparse = {f"hs_{number * 100_000}": torch.randn(8, 2, 64) for number in range(20)}
    for name, corpus in (("42 MB, 512 equal columns", files), ("20 files, sparse numbers", sparse)):
        (folder := scratch / name).mkdir()
        for stem, states in corpus.items():
            tensors = {"hidden_states": states.bfloat16(), "token_ids": torch.randperm(len(states))}
            save_file(tensors, folder / f"{stem}.safetensors")
        yield [name, f"{seconds(EHS_REPRO, 'audit', folder, status=(1,), repeats=3):.1f} s"]


def _write_chats(folder: Path, files: int, rows: int, is_stuck: bool = False) -> None:
    """Narrow, so that the comparison between files is most of the work. 64 tokens are shared."""
    import numpy as np
    from safetensors.numpy import save_file

    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(files):
        # Any sign and mantissa, with an exponent that makes it about 1.
        bits = random.integers(0, 1 << 16, (rows, 4, 32), np.uint16) & 0x87FF | 0x3800
        tokens = random.integers(0, 50_000, rows)
        if number == 0:
            shared = bits[:64].copy(), tokens[:64].copy()
        bits[:64], tokens[:64] = shared
        tokens[64] = number  # Or some would start alike for longer, with other rows.
        bits[:] = bits[0] if is_stuck else bits
        tensors = {"hidden_states": bits.view(np.float16), "token_ids": tokens}
        save_file(tensors, folder / f"hs_{number}.safetensors")


def _cost(folder: Path, status: int, *options: object) -> tuple[float, int]:
    """The CPU seconds of all of an audit's processes, and the megabytes of the largest."""
    command = [*map(str, (EHS_REPRO, "audit", folder, *options))]
    auditing = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, ended, usage = os.wait4(auditing.pid, 0)
    assert os.waitstatus_to_exitcode(ended) == status
    shutil.rmtree(folder)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def measure_scale(scratch: Path) -> Rows:
    yield ["Corpus", "CPU time", "Over the row above", "Largest process"]
    for sizes in (((2_000, 2048), (20_000, 2048)), ((1, 20_000), (1, 200_000))):
        before = None
        for files, rows in sizes:
            _write_chats(scratch / "corpus", files, rows, is_stuck=files == 1)
            taken, megabytes = _cost(scratch / "corpus", status=int(files == 1))
            name = (
                f"{files:,} files of {rows:,} tokens" if files > 1 else f"{rows:,} identical rows"
            )
            yield [
                name,
                f"{taken:.1f} s",
                f"{taken / before:.1f}" if before else "",
                f"{megabytes} MB",
            ]
            before = taken


def measure_damage(scratch: Path) -> Rows:
    import numpy as np
    from safetensors.numpy import save_file

    yield ["Corpus", "CPU time", "Largest process"]
    (folder := scratch / "corpus").mkdir()
    states, random = np.full((4096, 1, 4), np.nan, np.float16), np.random.default_rng(0)
    for number in range(_DAMAGED_FILES):
        tokens = random.integers(1, 30_000, len(states), np.uint16)
        tensors = {"hidden_states": states, "token_ids": tokens}
        save_file(tensors, folder / f"hs_{number}.safetensors")
    reports = ("--json", os.devnull, "--regenerate", scratch / "list")
    taken, megabytes = _cost(folder, 1, *reports)
    yield [f"{_DAMAGED_FILES:,} files of 4,096 rows of NaN", f"{taken:.0f} s", f"{megabytes} MB"]


def measure_reach(scratch: Path) -> Rows:
    """Of the files that the shipped cases find wrong, which does a scan with no model flag?"""
    yield ["vLLM", "Wrong files", "Flagged", "Right files", "Flagged", "Missed in"]
    for release in ((), ("--vllm", OLD)):
        ran = report("run-all", "--open", "--expect-known", *release)
        counts, missed = Counter(), []
        for result in ran["results"]:
            saved = [each for each in result["requests"] if each["hidden_states_path"]]
            if saved:
                folder = Path(saved[0]["hidden_states_path"]).parent
                findings = report("audit", folder)["findings"]
                flagged = {each["path"] for each in findings if each["kind"] not in _AS_PROBES_ARE}
            for each in saved:
                is_wrong = bool(each["mismatch_rows"])
                is_flagged = each["hidden_states_path"] in flagged
                counts[is_wrong] += 1
                counts[is_wrong, "flagged"] += is_flagged
                missed += [result["case"]] if is_wrong and not is_flagged else []
        cells = [str(counts[key]) for wrong in (True, False) for key in (wrong, (wrong, "flagged"))]
        yield [ran["vllm"], *cells, ", ".join(dict.fromkeys(missed))]


def measure_tolerance(scratch: Path) -> Rows:
    import torch
    from transformers import AutoModel, AutoTokenizer

    from ehs_repro.recompute.whole_files import TOLERANCE, distances
    from ehs_repro.reference import visit_states

    yield [
        "Model",
        "Median distance",
        "Worst distance",
        "Right rows flagged",
        "Shifted rows flagged",
    ]
    text = inspect.getdoc(argparse) + inspect.getsource(argparse)  # Prose, then code.
    for name in _MODELS:
        tokens = AutoTokenizer.from_pretrained(name)(text).input_ids[:1024]
        narrow, wide = (
            AutoModel.from_pretrained(name, dtype=dtype).requires_grad_(False)
            for dtype in (torch.bfloat16, torch.float32)
        )
        states: dict[int, torch.Tensor] = {}
        visit_states(narrow, tokens, states.__setitem__)
        saved = torch.stack([*states.values()][:-1], dim=1).float()
        right, shifted = (
            distances(wide, tokens, rows).diagonal(dim1=1, dim2=2).amax(dim=1)
            for rows in (saved, saved.roll(1, dims=0))
        )
        flagged = [str(int((rows > TOLERANCE).sum())) for rows in (right, shifted)]
        yield [f"`{name}`", f"{right.median():.3f}", f"{right.max():.2f}", *flagged]
