"""Benchmarks of `ehs-repro audit`: its speed, its memory use and the damage that it detects."""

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
# These kinds of finding are ignored, because the weightless test models cause them on purpose.
_EXPECTED_OF_TEST_MODELS = ("constant", "huge")
_MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2")
_WRITE_CORPUS = """
import sys, torch
from safetensors.torch import save_file
tensors = {"hidden_states": torch.randn(8192, 4, 4096).bfloat16(), "token_ids": torch.arange(8192)}
for path in sys.argv[1:]:
    save_file(tensors, path)
"""


def _read(path: Path) -> None:
    """Read a whole file, and discard its contents."""
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def _evict_from_page_cache(paths: list[Path]) -> None:
    os.sync()
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_speed(scratch: Path) -> Rows:
    """Compare the throughput of `audit` with that of just reading the same files."""
    yield ["Files", "Plain read", "Audit", "Speed ratio", "Peak memory of one process"]
    paths = [scratch / f"hs_{number}.safetensors" for number in range(_FILES)]
    run(sys.executable, "-c", _WRITE_CORPUS, *paths)
    gigabytes = sum(path.stat().st_size for path in paths) / 1e9
    for name, prepare in (
        ("Evicted from the page cache", _evict_from_page_cache),
        ("In the page cache", lambda paths: None),
    ):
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
    """Time `audit` on two small but awkward inputs: many equal columns, and sparse file numbers."""
    import torch
    from safetensors.torch import save_file

    yield ["Files", "Time"]
    files = {"hs_0": torch.randn(640, 1, 64).repeat(1, 512, 1)}
    sparse = {f"hs_{number * 100_000}": torch.randn(8, 2, 64) for number in range(20)}
    for name, corpus in (
        ("A 42 MB file with 512 equal columns", files),
        ("20 files numbered 100,000 apart", sparse),
    ):
        (folder := scratch / name).mkdir()
        for stem, states in corpus.items():
            tensors = {"hidden_states": states.bfloat16(), "token_ids": torch.randperm(len(states))}
            save_file(tensors, folder / f"{stem}.safetensors")
        yield [name, f"{seconds(EHS_REPRO, 'audit', folder, status=(1,), repeats=3):.1f} s"]


def _write_chats(folder: Path, files: int, rows: int, identical_rows: bool = False) -> None:
    """Write files of random hidden states that share their first 64 tokens, as chats do.

    The hidden size is small, so that most of the audit's time goes to comparing files with each
    other. With `identical_rows`, every row of a file is a copy of its first row.
    """
    import numpy as np
    from safetensors.numpy import save_file

    folder.mkdir()
    random = np.random.default_rng(0)
    for number in range(files):
        # Each float16 gets a random sign and mantissa, and an exponent that keeps it near 1.
        bits = random.integers(0, 1 << 16, (rows, 4, 32), np.uint16) & 0x87FF | 0x3800
        tokens = random.integers(0, 50_000, rows)
        if number == 0:
            shared = bits[:64].copy(), tokens[:64].copy()
        bits[:64], tokens[:64] = shared
        # A unique token ends the shared prefix. Otherwise two files could share more tokens by
        # chance, and `audit` would report that their rows for those tokens differ.
        tokens[64] = number
        bits[:] = bits[0] if identical_rows else bits
        tensors = {"hidden_states": bits.view(np.float16), "token_ids": tokens}
        save_file(tensors, folder / f"hs_{number}.safetensors")


def _audit_and_delete(folder: Path, status: int, *options: object) -> tuple[float, int]:
    """Audit a folder, check that the exit status is `status`, and delete the folder.

    Return the CPU seconds of all the audit's processes together, and the peak memory of the largest
    process in megabytes.
    """
    command = [*map(str, (EHS_REPRO, "audit", folder, *options))]
    auditing = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, wait_status, usage = os.wait4(auditing.pid, 0)
    assert os.waitstatus_to_exitcode(wait_status) == status
    shutil.rmtree(folder)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss >> 10


def measure_scale(scratch: Path) -> Rows:
    """Measure how the cost of `audit` grows with ten times the files, or ten times the rows."""
    yield ["Files", "CPU time", "Ratio to the row above", "Peak memory of one process"]
    for sizes in (((2_000, 2048), (20_000, 2048)), ((1, 20_000), (1, 200_000))):
        before = None
        for files, rows in sizes:
            _write_chats(scratch / "corpus", files, rows, identical_rows=files == 1)
            taken, megabytes = _audit_and_delete(scratch / "corpus", status=int(files == 1))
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
    """Measure the cost of `audit` and its reports when each of many files is damaged."""
    import numpy as np
    from safetensors.numpy import save_file

    yield ["Files", "CPU time", "Peak memory of one process"]
    (folder := scratch / "corpus").mkdir()
    states, random = np.full((4096, 1, 4), np.nan, np.float16), np.random.default_rng(0)
    for number in range(_DAMAGED_FILES):
        tokens = random.integers(1, 30_000, len(states), np.uint16)
        tensors = {"hidden_states": states, "token_ids": tokens}
        save_file(tensors, folder / f"hs_{number}.safetensors")
    reports = ("--json", os.devnull, "--regenerate", scratch / "list")
    taken, megabytes = _audit_and_delete(folder, 1, *reports)
    yield [f"{_DAMAGED_FILES:,} files of 4,096 rows of NaN", f"{taken:.0f} s", f"{megabytes} MB"]


def measure_reach(scratch: Path) -> Rows:
    """Count how many of the files that the shipped cases save are flagged by `audit`.

    `audit` runs without `--model`. The cases know which files have wrong rows, so those are counted
    separately from the other files.
    """
    yield [
        "vLLM",
        "Files with wrong rows",
        "Of those, flagged",
        "Other files",
        "Of those, flagged",
        "Cases with a missed file",
    ]
    for release in ((), ("--vllm", OLD)):
        run_report = report("run-all", "--open", "--expect-known", *release)
        counts, missed = Counter(), []
        for result in run_report["results"]:
            saved = [each for each in result["requests"] if each["hidden_states_path"]]
            if saved:
                folder = Path(saved[0]["hidden_states_path"]).parent
                findings = report("audit", folder)["findings"]
                flagged = {f["path"] for f in findings if f["kind"] not in _EXPECTED_OF_TEST_MODELS}
            for each in saved:
                is_wrong = bool(each["mismatch_rows"])
                is_flagged = each["hidden_states_path"] in flagged
                counts[is_wrong] += 1
                counts[is_wrong, "flagged"] += is_flagged
                missed += [result["case"]] if is_wrong and not is_flagged else []
        cells = [str(counts[key]) for wrong in (True, False) for key in (wrong, (wrong, "flagged"))]
        yield [run_report["vllm"], *cells, ", ".join(dict.fromkeys(missed))]


def measure_tolerance(scratch: Path) -> Rows:
    """Test the threshold above which `audit --model` reports a row as wrong, on real models.

    Correct bfloat16 hidden states are compared with float32 ones, and should stay below the
    threshold. The same states shifted by one row should exceed it.
    """
    import torch
    from transformers import AutoModel, AutoTokenizer

    from ehs_repro.recompute.whole_files import TOLERANCE, distances
    from ehs_repro.reference import visit_states

    yield [
        "Model",
        "Median distance",
        "Worst distance",
        "Correct rows flagged",
        "Shifted rows flagged",
    ]
    # The sample text is English prose followed by Python code.
    text = inspect.getdoc(argparse) + inspect.getsource(argparse)
    for name in _MODELS:
        tokens = AutoTokenizer.from_pretrained(name)(text).input_ids[:1024]
        in_bfloat16, in_float32 = (
            AutoModel.from_pretrained(name, dtype=dtype).requires_grad_(False)
            for dtype in (torch.bfloat16, torch.float32)
        )
        states: dict[int, torch.Tensor] = {}
        visit_states(in_bfloat16, tokens, states.__setitem__)
        saved = torch.stack([*states.values()][:-1], dim=1).float()
        correct, shifted = (
            distances(in_float32, tokens, rows).diagonal(dim1=1, dim2=2).amax(dim=1)
            for rows in (saved, saved.roll(1, dims=0))
        )
        flagged = [str(int((rows > TOLERANCE).sum())) for rows in (correct, shifted)]
        yield [f"`{name}`", f"{correct.median():.3f}", f"{correct.max():.2f}", *flagged]
