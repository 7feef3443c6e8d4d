"""`python -m ehs_repro.virtual_gpu` runs a script on the virtual GPU, with the current Python."""

import argparse
import sys

from .environment import GPU_MODELS, restart_on_virtual_gpu

parser = argparse.ArgumentParser(
    "python -m ehs_repro.virtual_gpu",
    usage="%(prog)s [--card NAME] (SCRIPT | -m MODULE | -c CODE) [ARGUMENTS...]",
    description="Run Python on the virtual GPU, which emulates an NVIDIA GPU on the CPU. All "
    "arguments except a leading --card or --help are passed to `python`.",
)
parser.add_argument("--card", choices=GPU_MODELS, help="The GPU model to emulate. Default: l40s.")
arguments = sys.argv[1:]
first = arguments[0] if arguments else "--help"
# Only a leading --card or --help is parsed here. All other arguments are passed to Python.
own_count = (
    2 if first == "--card" else int(first in ("-h", "--help") or first.startswith("--card="))
)
model = parser.parse_args(arguments[:own_count]).card
if not arguments[own_count:]:
    parser.error("nothing to run; give a script, -m MODULE or -c CODE")
restart_on_virtual_gpu(arguments[own_count:], model)
