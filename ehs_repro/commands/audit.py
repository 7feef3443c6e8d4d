"""Scans a corpus, recomputes a sample, and reports."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.progress import Progress

from ..audit import corpus, pools
from ..audit.against_model import choose_sample, compare_with_model
from ..audit.resume import SCAN_RULES, ResumableScan
from ..audits import Audit
from ..errors import Exit, InputError
from ..layer_ids import parse_ids
from ..reports.audit import as_json, print_audit
from ..reports.console import console_beside, err, write_report
from ..reports.terminal import say
from ..system.journal import resuming


def run_audit(
    folders: list[Path],
    *,
    quick: bool,
    model: str | None,
    layers: str | None,
    sample: int,
    regenerate: Path | None,
    json: Path | None,
    jobs: int | None,
    ray: str | None,
    restart: bool,
) -> Exit:
    console = console_beside(json, regenerate)
    if layers and not model:
        raise InputError(
            "--layers needs --model: only a model can tell which layer a column holds."
        )
    ids = parse_ids([layers]) if layers else None
    paths, findings = corpus.find_files(folders)
    if not paths:
        raise InputError(f"There is no .safetensors file in {', '.join(map(str, folders))}.")
    scan = functools.partial(
        pools.scan_locally, quick=quick, workers=jobs or min(os.cpu_count() or 1, 16)
    )
    if ray:
        scan = functools.partial(pools.scan_on_ray, quick=quick, address=ray)
    comparison = None
    inputs = (sorted(folder.resolve() for folder in folders), quick)
    with resuming("audit", inputs, restart, SCAN_RULES) as journal:
        resumable = ResumableScan(journal, paths)
        if resumable.done:
            say(err, f"Resuming, with {len(resumable.done)} files from the interrupted scan.")
        with _counting("Scanning", len(paths) - len(resumable.done)) as advance:
            for _ in resumable.finish(scan):
                advance()
        scanned = [resumable.done[path] for path in paths]
        if model:
            chosen = choose_sample(scanned, sample)
            with _counting("Recomputing", len(chosen)) as advance:
                comparison = compare_with_model(model, chosen, ids, advance)
    findings += [finding for file in scanned for finding in file.findings]
    findings += [*corpus.oddities(scanned), *corpus.gaps(paths)]
    findings += comparison.findings if comparison else []
    writing = [file.path for file in scanned if file.being_written]
    report = Audit(len(paths), findings, writing, quick, comparison)
    print_audit(console, report)
    write_report(json, as_json(report))
    write_report(regenerate, "".join(f"{path}\n" for path in report.to_regenerate))
    return Exit.FAILED if findings else Exit.PASSED


@contextmanager
def _counting(task: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; elsewhere a line for each tenth."""

    with Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
        counter = bar.add_task(task, total=total)

        def advance() -> None:
            bar.advance(counter)
            done = int(bar.tasks[0].completed)
            if not err.is_terminal and (done == total or done % max(total // 10, 100) == 0):
                err.print(f"{task}: {done} of {total} files")

        yield advance
