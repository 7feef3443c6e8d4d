import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ..errors import Exit, InputError
from ..layer_ids import parse_ids
from .options import JsonPath, Restart


def audit(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Searched recursively.")],
    quick: Annotated[bool, Option("--quick", help="Read only the headers.")] = False,
    model: Annotated[
        str | None, Option(metavar="NAME_OR_DIR", help="Recompute a sample with this model.")
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="IDS", help="The vLLM ids that the columns should hold.")
    ] = None,
    sample: Annotated[int, Option(min=1, metavar="N", help="How many files to recompute.")] = 16,
    regenerate: Annotated[
        Path | None, Option(help="Write the files to regenerate here, one a line.")
    ] = None,
    json: JsonPath = None,
    jobs: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Local processes. Default: the cores, up to 16."),
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Scan on this Ray cluster.")] = None,
    restart: Restart = False,
) -> None:
    """Scan saved hidden states for damage. It only reads, and resumes if interrupted."""
    from ..audit import corpus, pools
    from ..audit.against_model import choose_sample, compare_with_model
    from ..audit.resume import ResumableScan
    from ..journal import resuming
    from ..reports.audit import Audit, as_json, print_audit
    from ..reports.terminal import say
    from .console import console_beside, err, write_report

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
    with resuming("audit", (sorted(f.resolve() for f in folders), quick), restart) as journal:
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
    raise typer.Exit(Exit.FAILED if findings else Exit.PASSED)


@contextmanager
def _counting(task: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal; elsewhere a line for each tenth."""
    from rich.progress import Progress

    from .console import err

    with Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
        counter = bar.add_task(task, total=total)

        def advance() -> None:
            bar.advance(counter)
            done = int(bar.tasks[0].completed)
            if not err.is_terminal and (done == total or done % max(total // 10, 100) == 0):
                err.print(f"{task}: {done} of {total} files")

        yield advance
