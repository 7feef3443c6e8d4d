"""Compares the token ids in each file, such as hs_7.safetensors, with that row of the dataset."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..formats.audit_results import Finding, Scanned
from ..saved_files.fingerprints import digest_of
from .numbering import number_of

_COLUMNS = ("input_ids", "token_ids")
_READERS = {
    ".parquet": "from_parquet",
    ".json": "from_json",
    ".jsonl": "from_json",
    ".arrow": "from_file",
}


def load_tokens(path: Path) -> Any:
    """Load a local tokenized dataset, keeping only its token ids, in a column named `tokens`."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1")
    try:
        import datasets
    except ImportError as error:
        raise InputError(
            "--dataset needs the `datasets` package; install ehs-repro with its `dataset` extra."
        ) from error
    datasets.disable_progress_bars()
    try:
        reader = _READERS.get(path.suffix)
        rows = (getattr(datasets.Dataset, reader) if reader else datasets.load_from_disk)(str(path))
    except Exception as error:
        raise InputError(f"--dataset {path} cannot be read: {error}") from error
    if isinstance(rows, dict):
        if len(rows) != 1:
            raise InputError(
                f"--dataset {path} has several splits: {', '.join(rows)}. "
                "Give the folder of the split that the files were generated from."
            )
        (rows,) = rows.values()
    if (column := next((name for name in _COLUMNS if name in rows.column_names), None)) is None:
        raise InputError(
            f"--dataset {path} has no input_ids or token_ids column. "
            f"Its columns are {', '.join(rows.column_names)}."
        )
    return rows.select_columns(column).rename_column(column, "tokens").with_format("numpy")


def wrong_token_findings(dataset: Any, scanned: list[Scanned]) -> Iterator[Finding]:
    """Yield a finding for each numbered file that does not hold the tokens of its dataset row.

    Raises InputError if no file is numbered, or if the files seem to come from a different dataset.
    """
    numbered = [(file, n) for file in scanned if (n := number_of(Path(file.path))) is not None]
    if not numbered:
        raise InputError(
            "--dataset needs files named after their dataset row, such as hs_0.safetensors."
        )
    wrong = []
    for file, number in numbered:
        tokens = dataset[number]["tokens"].ravel() if number < len(dataset) else []
        # SpecForge truncates a dataset row to its own length limit.
        may_be_truncated = file.layout != "safetensors"
        if file.tokens_digest not in (
            None,
            digest_of(tokens[: file.tokens] if may_be_truncated else tokens),
        ):
            wrong.append((file, number))
    if not wrong:
        return
    wanted = {file.tokens_digest for file, _ in wrong}
    digests = (digest_of(row["tokens"].ravel()) for row in dataset)
    rows = {digest: at for at, digest in enumerate(digests) if digest in wanted}
    if len(wrong) == len(numbered) > 1 and not rows:
        raise InputError(
            "No file holds the tokens of any row of --dataset. "
            "Give the dataset that the files were generated from."
        )
    for file, number in wrong:
        held = f"row {rows[file.tokens_digest]}" if file.tokens_digest in rows else "no row"
        yield Finding(
            file.path,
            "wrong-tokens",
            detail=f"its tokens match {held} of the dataset, but its name says row {number}",
        )
