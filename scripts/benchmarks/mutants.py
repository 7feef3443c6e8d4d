"""Measures the CI gate on edited copies of vLLM: mutants that it should catch, and renames.

- COUNT is the number of edits to draw, and SEED selects them (default 0).
- STATE names a JSON file from which to resume. Delete it after changing ehs-repro.
- EXCEPT names the STATE file of an earlier sweep, whose edits are not drawn again.
- ONLY is a pattern that the name of each edit must contain.
"""

import functools
import json
import os
import random
import re
import shutil
import tempfile
import threading
import tomllib
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from ehs_repro.catalog.loading import CaseFile, select_cases
from ehs_repro.followups.pool import run_jobs
from ehs_repro.installations import Installation, open_installation
from ehs_repro.options import RunOptions
from ehs_repro.policy import ResultWithExpectation, with_final_verdict
from ehs_repro.reports.console import progress
from ehs_repro.results import Result
from ehs_repro.runner.workers import CannotStartError, Workers
from ehs_repro.session import Session
from ehs_repro.virtual_gpu.diagnosis import REJECTED_BY_TRITON

from . import extraction_tests
from .mutations import GUARDED, Mutant, mutants_of, private_names, renamed
from .timing import Rows

_EQUIVALENT = Path(__file__).with_name("equivalent_mutants.toml")
_TRACER = Path(__file__).with_name("trace_lines.py")
_TIMEOUT = 90
Item = TypeVar("Item")


class _State:
    """The results so far, which are saved after each one so that a sweep can resume."""

    def __init__(self, scratch: Path) -> None:
        self._path = Path(os.environ.get("STATE", scratch / "state.json"))
        self.saved = json.loads(self._path.read_bytes()) if self._path.exists() else {}
        self._lock = threading.Lock()

    def get(self, key: str, compute: Callable[[], Any]) -> Any:
        if key not in self.saved:
            value = compute()
            with self._lock:
                self.saved[key] = value
                self._path.write_text(json.dumps(self.saved))
        return self.saved[key]


def _equivalent_mutants() -> dict[str, str]:
    """Return the reason for each mutant that cannot change a result, by the mutant's name."""
    groups = tomllib.loads(_EQUIVALENT.read_text("utf-8"))["equivalent"]
    return {name: group["reason"] for group in groups for name in group["mutants"]}


def _drawn(items: list[Item], name_of: Callable[[Item], str], count: int) -> list[Item]:
    earlier = json.loads(Path(path).read_bytes()) if (path := os.environ.get("EXCEPT")) else {}
    wanted = re.compile(os.environ.get("ONLY", ""))
    items = [
        each for each in items if wanted.search(name_of(each)) and name_of(each) not in earlier
    ]
    random.Random(os.environ.get("SEED", "0")).shuffle(items)
    return items[: int(os.environ.get("COUNT", count))]


@contextmanager
def _edited(vllm: Installation, file: str, source: str, scratch: Path) -> Iterator[Installation]:
    """Yield a copy of vLLM in which one file has this source. The other files are links to it."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        package = shutil.copytree(vllm.package(), Path(folder, "vllm"), copy_function=os.symlink)
        (edited := Path(package, file)).unlink()
        edited.write_text(source, "utf-8")
        for bytecode in edited.parent.glob(f"__pycache__/{edited.stem}.*"):
            bytecode.unlink()
        yield replace(vllm, overlay=Path(folder))


def _results(
    vllm: Installation, files: list[CaseFile], scratch: Path, options: RunOptions
) -> Generator[Result, None, None]:
    """Run the cases as `run-all` does, and yield each result with its final verdict."""
    session, by_name = Session(options), {file.name: file for file in files}
    with (
        tempfile.TemporaryDirectory(dir=scratch, ignore_cleanup_errors=True) as logs,
        Workers(vllm, Path(logs), variables=session.variables) as workers,
    ):
        jobs = [session.job_for_file(workers, file) for file in files]
        with closing(run_jobs(workers, jobs, options.at_once, options.timeout)) as outcomes:
            for outcome in outcomes:
                expected = session.expected_of(by_name[outcome.result.case], vllm.version, False)
                yield with_final_verdict(ResultWithExpectation(outcome.result, expected))


def _coverage(vllm: Installation, files: list[CaseFile], scratch: Path) -> dict[str, list[str]]:
    """Return the guarded lines that each case reaches, as "FILE LINE", with fast cases first."""
    guarded = f"GUARDED_FILES={' '.join(f'/vllm/{file}' for file in GUARDED)}"
    options = RunOptions(patch=[str(_TRACER)], env=[guarded], timeout=600)
    reached = [
        (each.seconds, each.case, Path(each.log).with_name("lines.txt").read_text().splitlines())
        for each in _results(vllm, files, scratch, options)
        if each.log and not each.skipped
    ]
    return {case: sorted({*lines}) for _, case, lines in sorted(reached)}


def _reaches(mutant: Mutant, lines: set[str]) -> bool:
    return mutant.is_in_kernel or any(f"{mutant.file} {n}" in lines for n in mutant.lines)


def _cases_for(
    mutant: Mutant, files: dict[str, CaseFile], coverage: dict[str, set[str]]
) -> list[CaseFile]:
    """Return the cases that reach a mutant: the default ones first, and the broadest of those."""
    reaching = [files[case] for case, lines in coverage.items() if _reaches(mutant, lines)]
    return sorted(reaching, key=lambda file: (file.case.slow, not file.case.invariants))


def _did_not_start(result: Result) -> bool:
    """Return True if vLLM raised an exception or refused its settings before any request.

    On a GPU, a kernel that Triton rejects also stops vLLM then, when the warm-up compiles it.
    """
    raised = result.bad_input or any(finding.kind == "exception" for finding in result.findings)
    return raised and (not result.requests or bool(REJECTED_BY_TRITON.search(result.reason)))


def _outcome(vllm: Installation, mutant: Mutant, files: list[CaseFile], scratch: Path) -> list[str]:
    """Run the cases on a mutant until one fails, and return [outcome, detail]."""
    if not files:
        return ["missed", "No case reaches it"]
    without_verdict = []
    with _edited(vllm, mutant.file, mutant.source(), scratch) as mutated:
        try:
            results = _results(mutated, files, scratch, RunOptions(jobs=1, timeout=_TIMEOUT))
            with closing(results):
                for file, result in zip(files, results, strict=True):
                    if _did_not_start(result):
                        return ["invalid", result.reason]
                    if result.failed:
                        how = "caught by --slow" if file.case.slow else "caught"
                        return [how, f"{file.name}: {result.findings[0].kind}"]
                    without_verdict += [file.name] * result.errored
        except CannotStartError as error:
            return ["invalid", str(error)]
    return ["missed", f"No verdict: {', '.join(without_verdict)}" if without_verdict else ""]


def measure(scratch: Path) -> Rows:
    """Report each mutant's outcome, the scores, and the lines with mutants that no case reaches."""
    state, equivalent = _State(scratch), _equivalent_mutants()
    files = {file.name: file for file in select_cases(None, False, include_slow=True)[0]}
    with open_installation(None, None, progress) as vllm:
        every = mutants_of(vllm.package())
        traced = state.get("coverage", lambda: _coverage(vllm, [*files.values()], scratch))
        coverage = {case: set(lines) for case, lines in traced.items()}

        def outcome_of(mutant: Mutant) -> list[str]:
            if reason := equivalent.get(mutant.name):
                return ["equivalent", reason]
            chosen = _cases_for(mutant, files, coverage)
            return state.get(mutant.name, lambda: _outcome(vllm, mutant, chosen, scratch))

        mutants, counts = _drawn(every, lambda each: each.name, 100), Counter[str]()
        yield ["Outcome", "Mutant", "Edit", "Detail"]
        with ThreadPoolExecutor(RunOptions().at_once) as pool:
            for mutant, (outcome, detail) in zip(
                mutants, pool.map(outcome_of, mutants), strict=True
            ):
                counts[outcome] += 1
                yield [outcome, mutant.name, mutant.describe(), f"{detail:.200}"]
    yield ["All", f"{len(mutants)} of {len(every)} mutants", "", str(dict(counts))]
    counted = counts.total() - counts["invalid"] - counts["equivalent"]
    yield ["Score", "run-all", "", f"{counts['caught']} of {counted}"]
    yield ["Score", "run-all --slow", "", f"{counted - counts['missed']} of {counted}"]
    reached = set[str]().union(*coverage.values())
    for file in GUARDED:
        own = {each.lines[0] for each in every if each.file == file and not _reaches(each, reached)}
        yield ["Not reached", file, "", ", ".join(map(str, sorted(own)))]


def measure_upstream(scratch: Path) -> Rows:
    """Run vLLM's own extraction tests on the mutants that count toward the gate's score.

    STATE must name the file of a finished `mutants` sweep. COUNT draws a sample of its mutants.
    """
    state, equivalent, folder = _State(scratch), _equivalent_mutants(), scratch / "upstream"
    extraction_tests.prepare(folder)
    with open_installation(None, None, progress) as vllm:
        counted = [
            each
            for each in mutants_of(vllm.package())
            if each.name in state.saved
            and each.name not in equivalent
            and state.saved[each.name][0] != "invalid"
        ]
        mutants = _drawn(counted, lambda each: each.name, len(counted))

        def run_on(mutant: Mutant) -> tuple[bool, str]:
            with _edited(vllm, mutant.file, mutant.source(), scratch) as mutated:
                return extraction_tests.run(mutated, folder)

        def outcome_of(mutant: Mutant) -> tuple[bool, str]:
            return state.get(f"upstream {mutant.name}", functools.partial(run_on, mutant))

        yield ["Outcome", "Mutant", "Detail"]
        passed, detail = state.get("upstream", lambda: extraction_tests.run(vllm, folder))
        if not passed:
            raise SystemExit(f"error: vLLM's tests do not pass without a mutant: {detail}")
        yield ["passed", "None", detail]
        caught = 0
        with ThreadPoolExecutor(RunOptions().at_once) as pool:
            outcomes = pool.map(outcome_of, mutants)
            for mutant, (passed, detail) in zip(mutants, outcomes, strict=True):
                caught += not passed
                yield ["missed" if passed else "caught", mutant.name, detail]
    yield ["Score", "vLLM's extraction tests", f"{caught} of {len(mutants)}"]
    gate = Counter(state.saved[each.name][0] for each in mutants)
    yield ["Score", "run-all", f"{gate['caught']} of {len(mutants)}"]
    yield ["Score", "run-all --slow", f"{len(mutants) - gate['missed']} of {len(mutants)}"]


def measure_renames(scratch: Path) -> Rows:
    """Rename one of vLLM's private names at a time, and report which cases lose their pass."""
    state, files = _State(scratch), select_cases(None, False)[0]
    with open_installation(None, None, progress) as vllm:
        package = vllm.package()

        def verdicts(file: str, name: str) -> dict[str, str]:
            source = renamed((package / file).read_text("utf-8"), name)
            with _edited(vllm, file, source, scratch) as edited:
                return {r.case: r.verdict for r in _results(edited, files, scratch, RunOptions())}

        yield ["Name", "Failed", "Without a verdict", "Cases"]
        for file, name in _drawn(private_names(package), " ".join, 30):
            found = state.get(f"{file} {name}", functools.partial(verdicts, file, name))
            failed, lost = ([n for n in found if found[n] == v] for v in ("fail", "error"))
            yield [f"{name} in {file}", ", ".join(failed), ", ".join(lost), str(len(found))]
