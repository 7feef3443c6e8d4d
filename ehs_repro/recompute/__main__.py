"""The subprocess. It reads pickled arguments, and prints a line of JSON for each answer."""

import importlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

from . import Answer


def _print(answer: Answer) -> None:
    # A library may have left a line unfinished.
    print(f"\n{json.dumps(answer)}", flush=True)


arguments = pickle.load(sys.stdin.buffer)
with tempfile.TemporaryDirectory(prefix="ehs-repro-") as scratch:
    try:
        task = importlib.import_module(f".{sys.argv[1]}", __package__)
        for answer in task.answers(Path(scratch), **arguments):
            _print(answer)
    except Exception as error:
        _print({"error": " ".join(f"{type(error).__name__}: {error}".split())})
