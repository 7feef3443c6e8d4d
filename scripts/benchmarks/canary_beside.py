"""Checks that `ehs-repro canary --every` does not disturb a data-generation job."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from .timing import ROOT, Rows, report

sys.path.append(str(ROOT))
from tests.helpers import read_until, start_cli, with_speculators
from tests.servers import save_scaled_down_model, serving

_SERVE_FLAGS = ("--enforce-eager", "--max-model-len", 300, "--kv-cache-memory-bytes", 32 << 20)
_WRITE_DATASET = """
import random, sys, datasets, pyarrow
random.seed(0)
prompts = [random.choices(range(1, 1024), k=random.randint(20, 200)) for _ in range(300)]
# Without an explicit fingerprint, datasets would compute one with dill, which cannot pickle the
# tables of a recent pyarrow.
dataset = datasets.Dataset(pyarrow.table({"input_ids": prompts}), fingerprint="prompts")
dataset.with_format("torch").save_to_disk(sys.argv[1])
"""


def _worst_distance(one: Path, other: Path) -> float:
    """Return the largest relative distance between matching hidden states in two saved files."""
    from safetensors.torch import load_file

    first, second = load_file(one), load_file(other)
    assert first["token_ids"].equal(second["token_ids"])
    rows, others = first["hidden_states"].float(), second["hidden_states"].float()
    return float(((rows - others).norm(dim=-1) / rows.norm(dim=-1)).max())


def measure(scratch: Path) -> Rows:
    """Generate data with the speculators library: twice alone, and once while `canary` runs.

    Each run's files are audited, and compared with those of the first run. The environment variable
    SPECULATORS must be the path of a speculators checkout, because its wheel does not include the
    script that launches vLLM.
    """
    if not (launcher := Path(os.environ.get("SPECULATORS", ""), "scripts/launch_vllm.py")).exists():
        sys.exit("error: set SPECULATORS to the path of a checkout of vllm-project/speculators.")
    yield ["Run", "Files", "Largest difference from the first run", "`audit` findings", "`canary`"]
    env = with_speculators(scratch / "packages")
    subprocess.run([sys.executable, "-c", _WRITE_DATASET, scratch / "data"], env=env, check=True)
    model, *dtype = save_scaled_down_model("LlamaForCausalLM", scratch / "model")
    launcher_flags = (
        "--hidden-states-path",
        scratch / "states",
        "--target-layer-ids",
        1,
        2,
        3,
        "--",
    )

    with serving(
        scratch, [], model, *launcher_flags, *dtype, *_SERVE_FLAGS, program=[launcher]
    ) as served:

        def generate(name: str) -> list[str]:
            """Generate the data into the folder `name`, and return that run's row of the table."""
            client = [sys.executable, "-m", "speculators", "generate-offline-data"]
            client += ["--endpoint", f"{served.url}/v1", "--preprocessed-data", f"{scratch}/data"]
            client += ["--output", f"{scratch}/{name}", "--concurrency", "8", "--fail-on-error"]
            subprocess.run(client, env=env, check=True, stdout=sys.stderr)
            files = [*(scratch / name).iterdir()]
            worst = max(_worst_distance(scratch / "alone" / each.name, each) for each in files)
            findings = report("audit", scratch / name)["findings"]
            return [name, str(len(files)), f"{worst:.2g}", str(len(findings))]

        yield [*generate("alone"), ""]
        yield [*generate("alone-again"), ""]
        canary_process = start_cli(
            "canary", served.url, "--every", 0, "--json", scratch / "canary.json"
        )
        try:
            read_until(canary_process, "Round 1")
            row = generate("with-canary")
        finally:
            canary_process.send_signal(signal.SIGINT)
            canary_process.communicate()
    summary = json.loads((scratch / "canary.json").read_text())
    alarms = sum(each["verdict"] in ("fail", "error") for each in summary["results"])
    left = len([*served.states.glob("*canary*")])
    yield [*row, f"{summary['rounds']} rounds, {alarms} alarms, {left} files left behind"]
