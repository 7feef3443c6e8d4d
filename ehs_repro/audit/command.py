"""Scans a corpus, recomputes a sample, and reports."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import Exit, InputError
from ..formats.audit_results import MOST_LISTED, Audit, Comparison, Finding, Scanned, Unjudged
from ..layer_ids import parse_ids
from ..policy import exit_status
from ..reports.console import complain, counting, err
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Cause
from ..system.journal import resuming
from . import corpus, dataset, numbering, pools
from .across import compare_files
from .against_model import ModelError, choose_sample, compare_with_model
from .html_report import as_html
from .joins import joining
from .options import AuditOptions
from .picture import picture_of
from .recognising import recognised
from .report import as_json, print_audit
from .resume import JOURNAL_NAME, ResumableScan
from .runs import Files, summary_of
from .since import parse_time, written_since

_MOST_PICTURES = 24


def _scan(resumable: ResumableScan, paths: list[str], options: AuditOptions) -> list[Scanned]:
    workers = options.jobs or min(os.cpu_count() or 1, 16)
    scan = functools.partial(pools.scan_locally, quick=options.quick, workers=workers)
    if options.ray:
        scan = functools.partial(pools.scan_on_ray, quick=options.quick, address=options.ray)
    if resumable.done:
        say(err, f"Resuming, with {len(resumable.done)} files from the interrupted scan.")
    if older := resumable.by_older_rules:
        say(err, f"An older release scanned {older} files. They are read again, with more checks.")
    with counting("Scanning", len(paths) - len(resumable.done), "files") as advance:
        for _ in resumable.finish(scan):
            advance(1)
    return recognised([resumable.done[path] for path in paths])


def _missing(
    found: corpus.Corpus, numberings: list[numbering.Numbering], rows: Any
) -> Iterator[Finding]:
    missing = [each for manifest in found.manifests for each in numbering.missing_from(manifest)]
    if not found.unlisted:  # Otherwise any file may be in there.
        for each in numberings:
            missing += numbering.gaps(each, None if rows is None else len(rows))
    yield from missing
    yield from numbering.only_locked({*found.only_locked} - {each.path for each in missing})


def _recompute(
    runs: list[Files], findings: list[Finding], ids: list[int] | None, options: AuditOptions
) -> Comparison | None:
    assert options.model
    in_doubt = {each.path for each in findings if not each.certain}
    chosen = choose_sample(runs, in_doubt, options.sample)
    try:
        with counting("Recomputing", len(chosen), "files") as advance:
            on_file = functools.partial(advance, 1)
            return compare_with_model(options.model, chosen, runs, ids, options.max_memory, on_file)
    except ModelError as error:
        complain(str(error))  # What the scan has found still stands.
        return None


def _with_the_models_word(findings: list[Finding], comparison: Comparison) -> list[Finding]:
    def is_cleared(each: Finding) -> bool:
        return each.kind == "foreign-rows" and not each.certain and each.path in comparison.sound

    return [each for each in findings if not is_cleared(each)] + comparison.findings


def _audit(folders: list[Path], options: AuditOptions) -> Audit:
    if options.layers is not None and not options.model:
        raise InputError(
            "--layers needs --model: only a model can tell which layer a column holds."
        )
    ids = None if options.layers is None else parse_ids([options.layers])
    since = None if options.since is None else parse_time(options.since)
    rows = dataset.load_tokens(options.dataset) if options.dataset else None
    found = corpus.find_files(folders)
    inputs = (sorted(folder.resolve() for folder in folders), options.quick)
    with (
        resuming("audit", inputs, options.restart, JOURNAL_NAME) as journal,
        journal.attachment.open("a+b") as store,
    ):
        resumable = ResumableScan(journal, store, found.paths)
        scanned = _scan(resumable, found.paths, options)
        skipped = {file.path: file.skipped for file in scanned if file.skipped}
        scanned = [file for file in scanned if not file.skipped]
        numberings = [*numbering.numberings([n for n in found.names if n not in skipped])]
        with joining(journal.attachment.with_suffix(".join"), counting) as join:
            runs, between = compare_files(scanned, numberings, resumable.marks_of, join)
        findings = [finding for file in scanned for finding in file.findings]
        findings += [*between, *_missing(found, numberings, rows)]
        findings += [] if rows is None else dataset.other_tokens(rows, scanned)
        comparison = _recompute(runs, findings, ids, options) if options.model and scanned else None
    if not (scanned or findings or found.unlisted):
        where = ", ".join(map(str, folders))
        raise InputError(
            f"There is no .safetensors file, nor a .pt or .ckpt, with states in {where}."
        )
    findings = _with_the_models_word(findings, comparison) if comparison else findings
    findings += [] if since is None else written_since(since, scanned)
    findings += [
        replace(f, path=name) for f in findings for name in found.hard_links.get(f.path, ())
    ]
    unjudged = found.unlisted + [Unjudged(f.path, f.unjudged) for f in scanned if f.unjudged]
    return Audit(
        paths=[file.path for file in scanned],
        findings=findings,
        being_written=[file.path for file in scanned if file.being_written],
        quick=options.quick,
        comparison=comparison,
        unjudged=unjudged + (comparison.unjudged if comparison else []),
        skipped=dict(found.skipped + Counter(skipped.values())),
        runs=[*map(summary_of, runs)],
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
    paths = {"json": options.json, "regenerate": options.regenerate, "html": options.html}
    outputs = Outputs([*folders, options.dataset], **paths)
    if options.null and not options.regenerate:
        raise InputError("--null needs --regenerate.")
    audit = _audit(folders, options)
    print_audit(outputs.console, audit)
    outputs.write("json", as_json(audit))
    if options.regenerate:
        outputs.write("regenerate", _list_to_regenerate(audit, options.null))
    if options.html:
        damaged = dict.fromkeys(each.path for each in audit.findings if each.kind != "missing-file")
        drawn = ((path, picture) for path in damaged if (picture := picture_of(path)))
        outputs.write("html", as_html(audit, dict(itertools.islice(drawn, _MOST_PICTURES))))
    return exit_status(_causes(audit, options))


def _causes(audit: Audit, options: AuditOptions) -> list[Cause | None]:
    if audit.findings:  # They stand, whatever else went wrong.
        return ["vllm"]
    if options.model and not audit.comparison:
        return ["bad-input"]
    return ["no-evidence" if audit.unjudged else None]
