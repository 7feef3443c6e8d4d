"""`python -m ehs_repro.virtual_gpu`: runs Python on the virtual GPU, in this environment."""

import argparse
import sys

from .environment import GPU_MODELS, restart_on_virtual_gpu

parser = argparse.ArgumentParser(
    "python -m ehs_repro.virtual_gpu",
    usage="%(prog)s [--card NAME] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS...]",
    description="Run Python on the virtual GPU. The arguments are those that `python` takes.",
)
parser.add_argument("--card", choices=GPU_MODELS, help="The GPU model. Default: l40s.")
words = sys.argv[1:]
first = words[0] if words else "--help"
own = 2 if first == "--card" else int(first in ("-h", "--help") or first.startswith("--card="))
card = parser.parse_args(words[:own]).card
if not words[own:]:
    parser.error("give a script, -m MODULE or -c CODE")
restart_on_virtual_gpu(words[own:], card)
