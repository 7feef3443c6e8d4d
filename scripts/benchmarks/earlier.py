"""An earlier release of the harness beside this one, on a vLLM that both know."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ehs_repro.reports.console import progress
from ehs_repro.targets import open_target

from .timing import ROOT, run

EARLIER = "b516b2b"
RELEASE = "0.35.0"


@dataclass(frozen=True)
class Harness:
    source: Path
    python: Path
    """The one that has vLLM."""

    def report(self, command: str, *arguments: object) -> Any:
        harness = ("env", "-C", self.source, sys.executable, "-m", "ehs_repro")
        options = ("--python", self.python, "--json", "-")
        return json.loads(run(*harness, command, *options, *arguments, status=(0, 1)))


@contextmanager
def side_by_side(scratch: Path) -> Iterator[tuple[Harness, Harness]]:
    """The earlier one, and this one."""
    run("git", "clone", ROOT, earlier := scratch / "earlier")
    run("git", "-C", earlier, "checkout", EARLIER)
    run(sys.executable, "-m", "compileall", earlier / "ehs_repro", ROOT / "ehs_repro")
    with open_target(RELEASE, None, progress) as target:
        yield Harness(earlier, target.python), Harness(ROOT, target.python)
