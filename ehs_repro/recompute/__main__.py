"""The subprocess of `recompute`: reads pickled arguments, and prints each answer as a JSON line."""

import gc
import importlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

from . import Answer


def _print(answer: Answer) -> None:
    # Start a new line, in case a library has printed text without a line break.
    print(f"\n{json.dumps(answer)}", flush=True)


# Importing torch and Transformers creates many objects, which frequent collections would rescan.
gc.set_threshold(100_000)
arguments = pickle.load(sys.stdin.buffer)
with tempfile.TemporaryDirectory(prefix="ehs-repro-") as scratch:
    try:
        task = importlib.import_module(f".{sys.argv[1]}", __package__)
        for answer in task.answers(Path(scratch), **arguments):
            _print(answer)
    except Exception as error:
        _print({"error": " ".join(f"{type(error).__name__}: {error}".split())})
