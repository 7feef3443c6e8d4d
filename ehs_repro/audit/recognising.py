"""Decides which files were meant to hold hidden states, so that no other file is called damaged."""

import re
from dataclasses import replace
from pathlib import Path

from ..formats.audit_results import Scanned
from ..saved_files.scan import NO_STATES

_STATES_FILE_NAME = re.compile(r"hs_\d+\.safetensors|data_\d+\.ckpt(\.gz)?")
_SERIAL = re.compile(r"[0-9a-f]{6,}|\d+")


def _name_pattern(file: Scanned) -> tuple[str, str]:
    """Return the file's folder, and its name with numbers and hexadecimal ids replaced by "#".

    Files that one tool wrote into one folder have the same pattern.
    """
    return file.folder, _SERIAL.sub("#", Path(file.path).name)


def _doubt_missing_key(file: Scanned) -> Scanned:
    """Return a copy of `file` in which each `missing-key` finding is marked as not proving damage.

    Such a finding says that the file has no hidden states or no token ids. This is called when no
    similarly named file in the folder has both, so the tool that wrote the file may use other keys.
    """
    findings = [
        replace(finding, certain=False) if finding.kind == "missing-key" else finding
        for finding in file.findings
    ]
    return replace(file, findings=findings)


def classify_files(scanned: list[Scanned]) -> list[Scanned]:
    """Return the scan results, with findings kept only for files that should hold hidden states.

    If a file's contents do not show what it is, its name decides. The name must either follow the
    pattern of hidden-state files in the same folder, or be one that only such files have, like
    hs_5.safetensors. Any other broken file is skipped or reported as not judged.
    """
    patterns = {_name_pattern(file) for file in scanned if file.shows == "states"}

    def classify(file: Scanned) -> Scanned:
        if file.shows == "states":
            return file
        has_states_name = bool(_STATES_FILE_NAME.fullmatch(Path(file.path).name))
        if file.skipped and has_states_name:
            return Scanned(
                file.path, unjudged="it is named like a hidden-state file, but holds other data"
            )
        if not file.findings or _name_pattern(file) in patterns:
            return file
        if has_states_name:
            return _doubt_missing_key(file)
        if file.shows == "tokens":
            return Scanned(file.path, skipped=NO_STATES)
        why = file.findings[0].detail or file.findings[0].kind
        return Scanned(
            file.path,
            unjudged=f"neither its name nor its contents identify it as hidden states ({why})",
        )

    return [*map(classify, scanned)]
