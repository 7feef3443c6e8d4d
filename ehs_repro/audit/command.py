"""Runs `audit`: scans the files, optionally recomputes a sample, and writes the reports."""

import functools
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..catalog.model_configs import find_config
from ..errors import Exit, InputError
from ..formats.audit_results import (
    MAX_MISSING_LISTED,
    Audit,
    Comparison,
    Finding,
    Scanned,
    Unjudged,
)
from ..layer_ids import parse_ids
from ..policy import exit_status
from ..reports.console import complain, counting, err
from ..reports.outputs import Outputs
from ..reports.terminal import say
from ..results import Cause
from ..system.journal import resuming
from . import corpus, dataset, numbering, pools
from .against_drafter import needs_of
from .against_model import ModelError, choose_sample, compare_with_model
from .cross_file import compare_files
from .html_report import as_html
from .joins import joining
from .options import AuditOptions
from .picture import picture_of
from .recognising import classify_files
from .report import as_json, print_audit
from .resume import JOURNAL_NAME, ResumableScan
from .runs import Files, summary_of
from .since import parse_time, written_since

_MAX_PICTURES = 24


def _scan(resumable: ResumableScan, paths: list[str], options: AuditOptions) -> list[Scanned]:
    """Scan the files that have no saved result yet, and return the results for all of `paths`."""
    workers = options.jobs or min(os.cpu_count() or 1, 16)
    scan = functools.partial(pools.scan_locally, quick=options.quick, workers=workers)
    if options.ray:
        scan = functools.partial(pools.scan_on_ray, quick=options.quick, address=options.ray)
    if resumable.done:
        say(err, f"Resuming, with {len(resumable.done)} files already done by an interrupted scan.")
    if older := len(resumable.found_earlier):
        say(
            err,
            f"An interrupted scan by an older ehs-repro release covered {older} files. "
            "They will be read again, because this release has more checks.",
        )
    with counting("Scanning", len(paths) - len(resumable.done), "files") as advance:
        for _ in resumable.finish(scan):
            advance(1)
    return classify_files([resumable.done[path] for path in paths])


def _missing(
    found: corpus.Corpus, numberings: list[numbering.Numbering], rows: Any
) -> Iterator[Finding]:
    """Yield a finding for each file that should exist but does not.

    The evidence is an entry in a manifest.jsonl, a gap in a sequence of numbered file names
    (`numberings`), or a `.lock` file without its file. `rows` is the dataset given with --dataset,
    whose length gives the number of files to expect, or None.
    """
    missing = [each for manifest in found.manifests for each in numbering.missing_from(manifest)]
    # A file that seems to be missing may be in a folder that could not be listed.
    if not found.inaccessible:
        for each in numberings:
            missing += numbering.gaps(each, None if rows is None else len(rows))
    yield from missing
    yield from numbering.only_locked({*found.only_locked} - {each.path for each in missing})


def _recompute(
    runs: list[Files], findings: list[Finding], ids: list[int] | None, options: AuditOptions
) -> Comparison | None:
    """Compare a sample of files with --model. If the model is unusable, say so and return None.

    `runs` holds the files, grouped by generation job. Files with an uncertain entry in `findings`
    are sampled first. `ids` holds the layer ids from --layers.
    """
    assert options.model
    in_doubt = {each.path for each in findings if not each.certain}
    chosen = choose_sample(runs, in_doubt, options.sample)
    try:
        with counting("Recomputing", len(chosen), "files") as advance:
            on_file = functools.partial(advance, 1)
            return compare_with_model(options.model, chosen, runs, ids, options.max_memory, on_file)
    except ModelError as error:
        complain(str(error))  # The findings of the scan are still reported.
        return None


def _merge_model_findings(findings: list[Finding], comparison: Comparison) -> list[Finding]:
    """Return the scan's `findings` plus those from the comparison with the model.

    An uncertain `foreign-rows` finding, which means that two files share a vector and either could
    be the wrong one, is dropped if all of that file's rows match the model.
    """

    def is_cleared(each: Finding) -> bool:
        return each.kind == "foreign-rows" and not each.certain and each.path in comparison.healthy

    return [each for each in findings if not is_cleared(each)] + comparison.findings


def _audit(folders: list[Path], options: AuditOptions) -> Audit:
    """Scan the folders, run every check that the options ask for, and collect the results."""
    if options.layers is not None and not options.model:
        raise InputError(
            "--layers needs --model, because only the model can show which layers a file holds."
        )
    ids = None if options.layers is None else parse_ids([options.layers])
    since = None if options.since is None else parse_time(options.since)
    rows = dataset.load_tokens(options.dataset) if options.dataset else None
    needs = needs_of(find_config(options.drafter)) if options.drafter else None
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
            runs, cross_file_findings = compare_files(
                scanned, numberings, resumable.fingerprints_of, join
            )
        findings = [finding for file in scanned for finding in file.findings]
        findings += [*cross_file_findings, *_missing(found, numberings, rows)]
        findings += [] if rows is None else dataset.wrong_token_findings(rows, scanned)
        findings += needs.findings(scanned) if needs else []
        comparison = _recompute(runs, findings, ids, options) if options.model and scanned else None
    if not (scanned or findings or found.inaccessible):
        where = ", ".join(map(str, folders))
        raise InputError(
            f"There is no .safetensors file, .pt file or .ckpt file with hidden states in {where}."
        )
    findings = _merge_model_findings(findings, comparison) if comparison else findings
    findings += [] if since is None else written_since(since, scanned)
    findings += [
        replace(f, path=name) for f in findings for name in found.hard_links.get(f.path, ())
    ]
    unjudged = found.inaccessible + [Unjudged(f.path, f.unjudged) for f in scanned if f.unjudged]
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
    """Return the text of the --regenerate file, and warn about any paths that it omits.

    Each path is followed by a newline or, if `null` is set, by a NUL.
    """
    if not audit.lists_every_gap:
        say(
            err,
            f"Over {MAX_MISSING_LISTED} files are missing, so --regenerate lists only the first "
            "file of each long gap in the file numbers. --json gives the ends of each gap.",
            "yellow",
        )
    if null:
        return "".join(f"{path}\0" for path in audit.to_regenerate)
    listed = [path for path in audit.to_regenerate if path.splitlines() == [path]]
    if left_out := len(audit.to_regenerate) - len(listed):
        say(
            err,
            f"The --regenerate list omits {left_out} of the damaged files, because their paths "
            "contain a line break. Add --null to include them.",
            "yellow",
        )
    return "".join(f"{path}\n" for path in listed)


def run_audit(folders: list[Path], options: AuditOptions) -> Exit:
    """Audit the folders, print the findings, write the requested reports, and return the status."""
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
        outputs.write("html", as_html(audit, dict(itertools.islice(drawn, _MAX_PICTURES))))
    return exit_status([_cause(audit, options)])


def _cause(audit: Audit, options: AuditOptions) -> Cause | None:
    """Return the reason why the audit did not pass, for `exit_status`.

    It is "vllm" if there are findings, "bad-input" if --model could not be used,
    "no-evidence" if some files could not be checked, and None for a pass.
    """
    if audit.findings:  # Findings take precedence over anything else that went wrong.
        return "vllm"
    if options.model and not audit.comparison:
        return "bad-input"
    return "no-evidence" if audit.unjudged else None
