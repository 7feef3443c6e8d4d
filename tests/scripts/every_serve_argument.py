"""Gives each argument of vLLM's parser another value, and prints those that `check` would change.

This script runs under `ehs-repro exec`. Its argument is a JSON file with the case to serve.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

from ehs_repro.cases import Case
from ehs_repro.formats.protocol import Job
from ehs_repro.worker.compat import engine, releases, serve_merging, server
from ehs_repro.worker.references.factory import model_for

case = Case.model_validate_json(Path(sys.argv[1]).read_bytes())
job = Job(name="walk", case=case, directory=tempfile.mkdtemp())
parser, serve = releases.serve_parser()
serve.add_argument("--argument-of-a-later-release")
own = parser.parse_args(server.own_words(engine.arguments_of(job, model_for(case), ()), 1234))
defaults, users = parser.parse_args(["serve"]), parser.parse_args(["serve", *case.serve.arguments])
names = [action.dest for action in serve._actions if action.dest in vars(defaults)]
for name in names:
    # The arguments that the case gives keep their values, which have to be merged with its own.
    if serve_merging.to_json(getattr(users, name)) == serve_merging.to_json(
        getattr(defaults, name)
    ):
        setattr(users, name, f"the user's {name}")
final = serve_merging.merged(copy.deepcopy(users), own, defaults, server.forced_arguments(case), ())
print(
    "RESULT", json.dumps({"all": names, "changed": [*serve_merging.changes_between(users, final)]})
)
