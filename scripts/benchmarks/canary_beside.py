"""speculators' own launcher and client, alone and beside `canary --every`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

from .timing import ROOT, Rows, report

sys.path.append(str(ROOT))
from tests.helpers import read_until, start_cli, with_speculators
from tests.servers import save_shrunk, serving

_SIZES = ("--enforce-eager", "--max-model-len", 300, "--kv-cache-memory-bytes", 32 << 20)
_WRITE_DATASET = """
import random, sys, datasets, pyarrow
random.seed(0)
prompts = [random.choices(range(1, 1024), k=random.randint(20, 200)) for _ in range(300)]
# It is given a fingerprint, as dill cannot pickle the tables of a recent pyarrow.
dataset = datasets.Dataset(pyarrow.table({"input_ids": prompts}), fingerprint="prompts")
dataset.with_format("torch").save_to_disk(sys.argv[1])
"""


def _worst_distance(one: Path, other: Path) -> float:
    from safetensors.torch import load_file

    first, second = load_file(one), load_file(other)
    assert first["token_ids"].equal(second["token_ids"])
    rows, others = first["hidden_states"].float(), second["hidden_states"].float()
    return float(((rows - others).norm(dim=-1) / rows.norm(dim=-1)).max())


def measure(scratch: Path) -> Rows:
    """SPECULATORS in the environment names a checkout, as the launcher is in no wheel."""
    if not (launcher := Path(os.environ.get("SPECULATORS", ""), "scripts/launch_vllm.py")).exists():
        sys.exit("Set SPECULATORS to a checkout of vllm-project/speculators.")
    yield ["Corpus", "Files", "Worst row, against the first", "Audit's findings", "The canary"]
    env = with_speculators(scratch / "packages")
    subprocess.run([sys.executable, "-c", _WRITE_DATASET, scratch / "data"], env=env, check=True)
    model, *dtype = save_shrunk("LlamaForCausalLM", scratch / "model")
    own = ("--hidden-states-path", scratch / "states", "--target-layer-ids", 1, 2, 3, "--")

    with serving(scratch, [], model, *own, *dtype, *_SIZES, program=[launcher]) as served:

        def generate(name: str) -> list[str]:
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
        watching = start_cli("canary", served.url, "--every", 0, "--json", scratch / "canary.json")
        try:
            read_until(watching, "Round 1")
            row = generate("beside")
        finally:
            watching.send_signal(signal.SIGINT)
            watching.communicate()
    ran = json.loads((scratch / "canary.json").read_text())
    alarms = sum(each["verdict"] in ("fail", "error") for each in ran["results"])
    left = len([*served.states.glob("*canary*")])
    yield [*row, f"{ran['rounds']} rounds, {alarms} alarms, {left} files left"]
