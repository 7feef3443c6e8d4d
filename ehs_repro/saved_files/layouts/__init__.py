"""Opens a file of any layout as one kind of sample."""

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
from .sample import CannotTellError, DamagedError, Parts, Sample, width_of

SUFFIXES = (".safetensors", ".pt", ".ckpt", ".ckpt.gz")
MAX_ROWS = 1 << 22
MAX_ROW_VALUES = 1 << 24
MAX_COLUMNS = 512
_START_BYTES = 4096


def _safetensors(file: BinaryIO) -> Parts:
    tensors = read_header(file)
    parts = readers.of_safetensors(tensors)
    try:
        with safe_open(f"/dev/fd/{file.fileno()}", "numpy"):
            return parts
    except SafetensorError as error:
        if not all(width_of(tensor.dtype) for tensor in tensors.values()):
            raise CannotTellError(
                f"safetensors does not know one of its dtypes: {error}"
            ) from error
        raise ValueError(f"safetensors refuses it: {error}") from error


def _unzipped(file: BinaryIO, files: contextlib.ExitStack) -> BinaryIO:
    plain: BinaryIO = files.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    try:
        shutil.copyfileobj(gzip.GzipFile(fileobj=file), plain)
    except EOFError as error:
        raise DamagedError("truncated", "its gzip stream ends early") from error
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(str(error)) from error
    plain.seek(0)
    return plain


def names_states(path: str) -> bool:
    """Whether its start names both states and token ids, as even a file that is cut short may."""
    start = b""
    with contextlib.suppress(OSError, EOFError, zlib.error):
        if Path(path).is_file():
            with gzip.open(path) if path.endswith(".gz") else Path(path).open("rb") as file:
                start = file.read1(_START_BYTES)
    return b"hidden_state" in start and (b"token_ids" in start or b"input_ids" in start)


@contextlib.contextmanager
def opened(path: str) -> Iterator[Sample]:
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise ValueError("it is not a regular file")
    with contextlib.ExitStack() as files:
        file: BinaryIO = files.enter_context(Path(path).open("rb", buffering=0))
        file = _unzipped(file, files) if path.endswith(".gz") else file
        is_safetensors = path.endswith(".safetensors")
        sample = Sample(
            file, _safetensors(file) if is_safetensors else readers.of_archive(read_archive(file))
        )
        rows, columns, hidden = sample.shape
        lists = filter(None, (sample.parts.token_ids, sample.parts.loss_mask))
        tokens = max((size for each in lists for size in each.shape), default=0)
        if (
            max(rows, tokens) > MAX_ROWS
            or columns > MAX_COLUMNS
            or columns * hidden > MAX_ROW_VALUES
        ):
            raise CannotTellError(f"its shape, {[*sample.shape]}, is past the limits of a scan")
        yield sample
