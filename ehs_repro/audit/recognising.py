"""Keeps findings only for files that are known to be hidden states."""

import re
from dataclasses import replace
from pathlib import Path

from ..formats.audit_results import Scanned
from ..saved_files.scan import NO_STATES

_ONLY_FOR_STATES = re.compile(r"hs_\d+\.safetensors|data_\d+\.ckpt(\.gz)?")
_SERIAL = re.compile(r"[0-9a-f]{6,}|\d+")


def _pattern(file: Scanned) -> tuple[str, str]:
    """What it shares with the names that the same tool gives in its folder."""
    return file.folder, _SERIAL.sub("#", Path(file.path).name)


def _without_siblings(file: Scanned) -> Scanned:
    """Doubt a missing key, since no file that is named like this one shows it to be expected."""
    findings = [
        replace(finding, certain=False) if finding.kind == "missing-key" else finding
        for finding in file.findings
    ]
    return replace(file, findings=findings)


def recognised(scanned: list[Scanned]) -> list[Scanned]:
    """Where its contents do not show what a file is, its name has to."""
    patterns = {_pattern(file) for file in scanned if file.shows == "states"}

    def settled(file: Scanned) -> Scanned:
        if file.shows == "states":
            return file
        has_their_name = bool(_ONLY_FOR_STATES.fullmatch(Path(file.path).name))
        if file.skipped and has_their_name:
            return Scanned(file.path, unjudged="it is named as states are, but holds other things")
        if not file.findings or _pattern(file) in patterns:
            return file
        if has_their_name:
            return _without_siblings(file)
        if file.shows == "tokens":
            return Scanned(file.path, skipped=NO_STATES)
        why = file.findings[0].detail or file.findings[0].kind
        return Scanned(
            file.path, unjudged=f"nothing shows that it holds a trainer's states ({why})"
        )

    return [*map(settled, scanned)]
