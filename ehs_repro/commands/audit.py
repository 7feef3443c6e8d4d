"""Scans a corpus, recomputes a sample, and reports."""

import functools
import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.progress import Progress

from ..audit import across, corpus, dataset, numbering, pools
from ..audit.against_model import ModelError, choose_sample, compare_with_model
from ..audit.picture import picture_of
from ..audit.resume import SCAN_RULES, ResumableScan
from ..errors import Exit, InputError
from ..formats.audit_results import MOST_LISTED, Audit, Comparison, Finding, Scanned, Unjudged
from ..layer_ids import parse_ids
from ..policy import exit_status
from ..reports.audit import as_json, print_audit
from ..reports.audit_page import as_html
from ..reports.console import complain, console_beside, err, write_report
from ..reports.terminal import say
from ..results import Cause
from ..system.journal import resuming
from .audit_options import AuditOptions

_MOST_PICTURES = 24


def _scan(resumable: ResumableScan, paths: list[str], options: AuditOptions) -> list[Scanned]:
    workers = options.jobs or min(os.cpu_count() or 1, 16)
    scan = functools.partial(pools.scan_locally, quick=options.quick, workers=workers)
    if options.ray:
        scan = functools.partial(pools.scan_on_ray, quick=options.quick, address=options.ray)
    if resumable.done:
        say(err, f"Resuming, with {len(resumable.done)} files from the interrupted scan.")
    with _counting("Scanning", len(paths) - len(resumable.done)) as advance:
        for _ in resumable.finish(scan):
            advance()
    return [resumable.done[path] for path in paths]


def _between_files(scanned: list[Scanned], resumable: ResumableScan) -> Iterator[Finding]:
    for files in corpus.by_layout(scanned):
        yield from corpus.oddities(files)
        alike = defaultdict(list)
        for file in files:
            alike[file.dtype, str(file.row_shape)].append(file)
        for group in alike.values():
            yield from across.compare_rows(group, resumable.marks_of)


def _missing(found: corpus.Corpus, rows: Any) -> Iterator[Finding]:
    for manifest in found.manifests:
        yield from numbering.missing_from(manifest)
    if not found.unlisted:  # Otherwise any file may be in there.
        for each in numbering.numberings(found.paths):
            yield from numbering.gaps(each, None if rows is None else len(rows))


def _recompute(
    scanned: list[Scanned], ids: list[int] | None, options: AuditOptions
) -> Comparison | None:
    assert options.model
    chosen = choose_sample(scanned, options.sample)
    try:
        with _counting("Recomputing", len(chosen)) as advance:
            return compare_with_model(options.model, chosen, ids, options.max_memory, advance)
    except ModelError as error:
        complain(str(error))  # What the scan has found still stands.
        return None


def _audit(folders: list[Path], options: AuditOptions) -> Audit:
    if options.layers and not options.model:
        raise InputError(
            "--layers needs --model: only a model can tell which layer a column holds."
        )
    ids = parse_ids([options.layers]) if options.layers else None
    rows = dataset.load_tokens(options.dataset) if options.dataset else None
    found = corpus.find_files(folders)
    inputs = (sorted(folder.resolve() for folder in folders), options.quick)
    with (
        resuming("audit", inputs, options.restart, SCAN_RULES) as journal,
        journal.attachment.open("a+b") as store,
    ):
        resumable = ResumableScan(journal, store, found.paths)
        scanned = _scan(resumable, found.paths, options)
        found.skipped.update(file.skipped for file in scanned if file.skipped)
        scanned = [file for file in scanned if not file.skipped]
        findings = found.dangling + [finding for file in scanned for finding in file.findings]
        findings += [*_between_files(scanned, resumable), *_missing(found, rows)]
        findings += [] if rows is None else dataset.other_tokens(rows, scanned)
        comparison = _recompute(scanned, ids, options) if options.model and scanned else None
    if not (scanned or findings or found.unlisted):
        where = ", ".join(map(str, folders))
        raise InputError(
            f"There is no .safetensors file, nor a .pt or .ckpt with states, in {where}."
        )
    unjudged = found.unlisted + [Unjudged(f.path, f.unjudged) for f in scanned if f.unjudged]
    older = resumable.with_fewer_checks
    return Audit(
        paths=[file.path for file in scanned],
        findings=findings + (comparison.findings if comparison else []),
        being_written=[file.path for file in scanned if file.being_written],
        quick=options.quick,
        comparison=comparison,
        unjudged=unjudged + (comparison.unjudged if comparison else []),
        skipped=dict(found.skipped),
        notes=(
            [f"An older release scanned {older} files, with fewer checks. Run it again."]
            if older
            else []
        ),
    )


def _list_to_regenerate(audit: Audit, null: bool) -> str:
    if not audit.lists_every_gap:
        say(
            err,
            f"Over {MOST_LISTED} files are missing, so the list has only the first of each run.",
            "yellow",
        )
    if null:
        return "".join(f"{path}\0" for path in audit.to_regenerate)
    listed = [path for path in audit.to_regenerate if path.splitlines() == [path]]
    if left_out := len(audit.to_regenerate) - len(listed):
        say(err, f"The list lacks {left_out} with a line break in the name; use --null.", "yellow")
    return "".join(f"{path}\n" for path in listed)


def run_audit(folders: list[Path], options: AuditOptions) -> Exit:
    console = console_beside(options.json, options.regenerate, options.html)
    if options.null and not options.regenerate:
        raise InputError("--null needs --regenerate.")
    audit = _audit(folders, options)
    print_audit(console, audit)
    write_report(options.json, as_json(audit))
    if options.regenerate:
        write_report(options.regenerate, _list_to_regenerate(audit, options.null))
    if options.html:
        damaged = dict.fromkeys(each.path for each in audit.findings if each.kind != "missing-file")
        drawn = ((path, picture) for path in damaged if (picture := picture_of(path)))
        write_report(options.html, as_html(audit, dict(itertools.islice(drawn, _MOST_PICTURES))))
    return exit_status(_causes(audit, options))


def _causes(audit: Audit, options: AuditOptions) -> list[Cause | None]:
    if audit.findings:  # They stand, whatever else went wrong.
        return ["vllm"]
    if options.model and not audit.comparison:
        return ["bad-input"]
    return ["no-evidence" if audit.unjudged else None]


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
