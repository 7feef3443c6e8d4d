"""Downloads the tests of the installed vLLM, runs them under `exec`, and counts the outcomes."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from ehs_repro.reports.documents import markdown_table
from ehs_repro.system.files import cache_root
from ehs_repro.targets import index

FOLDERS = ("tests/v1/worker", "tests/v1/cudagraph", "tests/v1/spec_decode")
OUTCOMES = ("passed", "failed", "skipped", "needs a download")


def downloaded_tests() -> Path:
    """Without the distribution's `vllm` folder, which would be imported in the wheel's place."""
    release = version("vllm")
    root = cache_root() / "upstream" / release
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        finder = index.finder(no_binary=("vllm",))
        found = finder.find_best_match(f"vllm=={release}").best
        if found is None:
            sys.exit(f"error: the package index has no source distribution of vLLM {release}.")
        with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
            source = finder.download_and_unpack(found.link, Path(scratch, "source"))
            shutil.rmtree(source / "vllm")
            source.rename(root)
    return root


def main() -> None:
    root, chosen = downloaded_tests(), sys.argv[1:] or FOLDERS
    if missing := [path for path in chosen if not (root / path).exists()]:
        sys.exit(f"error: vLLM's source distribution has no {missing[0]}.")
    record = root / "outcomes.jsonl"
    record.write_text("")
    with tempfile.TemporaryDirectory() as no_models:
        offline = ["--env", "HF_HUB_OFFLINE=1", "--env", f"HF_HOME={no_models}"]
        offline += ["--env", "CUDA_VISIBLE_DEVICES=0"]  # Some would use two cards in one process.
        script = [Path(__file__).with_name("run_files.py"), record, *chosen]
        command = [sys.executable, "-m", "ehs_repro", "exec", *offline, "--", *script]
        subprocess.run(command, cwd=root, check=True)
    tests = {test["id"]: test for test in map(json.loads, record.read_text().splitlines())}.values()
    for outcome in ("skipped", "failed"):
        causes = Counter(
            f"{test['id'].partition('::')[0]}: {test['cause']}"
            for test in tests
            if test["outcome"] == outcome
        )
        for cause, count in sorted(causes.items()):
            print(f"{count:>4} {outcome} in {cause}")
    rows = []
    for path in chosen:
        counts = Counter(test["outcome"] for test in tests if test["id"].startswith(path))
        rows.append([path, *(str(counts[outcome]) for outcome in OUTCOMES)])
    print(f"\n{markdown_table(['Tests', *OUTCOMES], rows)}\nEach file's log is in {root / 'logs'}.")


main()
