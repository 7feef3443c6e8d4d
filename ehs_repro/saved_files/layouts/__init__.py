"""Opens a hidden-state file from any supported tool as a `Sample`, without importing torch.

A layout is one tool's choice of file format, keys and tensor shapes.
"""

import contextlib
import gzip
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from safetensors import SafetensorError, safe_open

from . import readers
from .archive import read_archive
from .header import read_header
from .sample import CannotJudgeError, DamagedError, Parts, Sample, width_of

SUFFIXES = (".safetensors", ".pt", ".ckpt", ".ckpt.gz")
MAX_ROWS = 1 << 22
MAX_ROW_VALUES = 1 << 24
MAX_COLUMNS = 512
_START_BYTES = 4096


def _safetensors(file: BinaryIO) -> Parts:
    """Locate the tensors of a safetensors file, and check that the library would also accept it."""
    tensors = read_header(file)
    parts = readers.parts_of_safetensors(tensors)
    try:
        with safe_open(f"/dev/fd/{file.fileno()}", "numpy"):
            return parts
    except SafetensorError as error:
        if not all(width_of(tensor.dtype) for tensor in tensors.values()):
            raise CannotJudgeError(
                f"it has a dtype that the safetensors library does not support: {error}"
            ) from error
        raise ValueError(f"the safetensors library cannot open it: {error}") from error


def _unzipped(file: BinaryIO, files: contextlib.ExitStack) -> BinaryIO:
    """Decompress a gzip file into a temporary file, which is deleted when `files` closes."""
    plain: BinaryIO = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    try:
        shutil.copyfileobj(gzip.GzipFile(fileobj=file), plain)
    except EOFError as error:
        raise DamagedError("truncated", "its gzip stream ends early") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(str(error)) from error
    plain.seek(0)
    return plain


def starts_like_states_file(path: str) -> bool:
    """Return True if the file's first bytes contain the keys of both hidden states and token ids.

    This can identify a hidden-state file even when it is truncated.
    """
    start = b""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if Path(path).is_file():
            with gzip.open(path) if path.endswith(".gz") else Path(path).open("rb") as file:
                start = file.read1(_START_BYTES)
    return b"hidden_state" in start and (b"token_ids" in start or b"input_ids" in start)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Sample]:
    """Open a hidden-state file, and yield a `Sample`, which reads its states, token ids and masks.

    Raises DamagedError or ValueError for a broken file, NotStatesError for a file that holds
    something else, and CannotJudgeError for a file that may be healthy but cannot be checked.
    """
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise ValueError("it is not a regular file")
    with contextlib.ExitStack() as files:
        file: BinaryIO = files.enter_context(Path(path).open("rb", buffering=0))
        file = _unzipped(file, files) if path.endswith(".gz") else file
        is_safetensors = path.endswith(".safetensors")
        sample = Sample(
            file,
            _safetensors(file) if is_safetensors else readers.parts_of_archive(read_archive(file)),
        )
        rows, columns, hidden = sample.shape
        lists = filter(None, (sample.parts.token_ids, sample.parts.loss_mask))
        tokens = max((size for each in lists for size in each.shape), default=0)
        for size, limit, unit in (
            (rows, MAX_ROWS, "rows of hidden states"),
            (tokens, MAX_ROWS, "token ids or loss mask weights"),
            (columns, MAX_COLUMNS, "saved layers"),
            (columns * hidden, MAX_ROW_VALUES, "values per token"),
        ):
            if size > limit:
                raise CannotJudgeError(
                    f"it has {size:,} {unit}, but ehs-repro reads at most {limit:,}"
                )
        yield sample
