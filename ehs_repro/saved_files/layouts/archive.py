"""Locates the tensors in a `torch.save` file, without importing torch or running pickled code."""

import collections
import io
import pickle
import struct
import zipfile
import zlib
from typing import Any, BinaryIO

from .sample import CannotJudgeError, DamagedError, NotStatesError, StoredTensor, width_of

_MAX_PICKLE_BYTES = 16 << 20
_BYTES_PER_READ = 512 << 10
_DTYPES = {
    "BFloat16Storage": "BF16",
    "HalfStorage": "F16",
    "FloatStorage": "F32",
    "DoubleStorage": "F64",
    "LongStorage": "I64",
    "IntStorage": "I32",
    "ShortStorage": "I16",
    "CharStorage": "I8",
    "ByteStorage": "U8",
    "BoolStorage": "BOOL",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
}


class _Inert(dict[Any, Any]):
    """A stub that replaces any class or function that the pickle names, so that none is run."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    __setstate__ = append = extend = __init__


class _Unpickler(pickle.Unpickler):
    """Unpickles a `torch.save` archive, turning each tensor into a StoredTensor."""

    def __init__(self, archive: zipfile.ZipFile, file: BinaryIO, name: str) -> None:
        super().__init__(io.BytesIO(archive.read(name)))
        self._archive, self._file, self._folder = archive, file, name.removesuffix("data.pkl")

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return self._tensor
        if module == "torch":
            return _DTYPES.get(name, name)
        return collections.OrderedDict if name == "OrderedDict" else _Inert

    def persistent_load(self, saved: Any) -> tuple[Any, zipfile.ZipInfo]:
        return saved[1], self._archive.getinfo(f"{self._folder}data/{saved[2]}")

    def _tensor(
        self, storage: Any, offset: int, shape: Any, strides: Any, *rest: Any
    ) -> StoredTensor:
        """Return a tensor's dtype, shape and location in the file, without reading its data.

        The unpickler calls this in place of torch's `_rebuild_tensor_v2` and `_rebuild_tensor_v3`.
        """
        dtype = str(rest[2] if rest[2:] and isinstance(rest[2], str) else storage[0])
        member = storage[1]
        if member.compress_type != zipfile.ZIP_STORED:
            raise CannotJudgeError("its tensors are stored compressed, which is not supported")
        width = width_of(dtype) or 0
        last = offset + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        if min((offset, *shape, *strides)) < 0 or (
            all(shape) and (last + 1) * width > member.file_size
        ):
            raise ValueError("a tensor extends past the end of its storage")
        # A zip member's data follows a 30-byte header and two fields, whose lengths are at byte 26.
        self._file.seek(member.header_offset + 26)
        data = member.header_offset + 30 + sum(struct.unpack("<HH", self._file.read(4)))
        return StoredTensor(dtype, tuple(shape), tuple(strides), data + offset * width)


def verify_checksums(file: BinaryIO) -> None:
    """Raise DamagedError if a member of the zip archive fails its CRC-32."""
    with zipfile.ZipFile(file) as archive:
        # With torch.serialization.set_crc32_options(False), every checksum is 0.
        for member in (each for each in archive.infolist() if each.CRC):
            try:
                with archive.open(member) as contents:
                    while contents.read(_BYTES_PER_READ):
                        pass
            except (zipfile.BadZipFile, EOFError, zlib.error) as error:
                raise DamagedError("bad-checksum", str(error)) from error


def read_archive(file: BinaryIO) -> dict[Any, Any]:
    """Return the dictionary saved in a `torch.save` file, with a StoredTensor for each tensor.

    Raises ValueError or DamagedError if torch could not load the file either.
    """
    start = file.read(4)
    if start[:1] == pickle.PROTO:
        raise CannotJudgeError(
            "it is a plain pickle, the format of torch before 1.6, which ehs-repro does not read"
        )
    if not b"PK\x03\x04".startswith(start):
        raise ValueError("it does not start with the zip header that torch.save writes")
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile:
        raise DamagedError(
            "truncated", "the zip directory at the end of the file is missing"
        ) from None
    for member in archive.infolist():
        # A CRC of 0 means that torch saved no checksum. zipfile skips its check without `CRC`.
        if not member.CRC:
            del member.CRC
    pickles = [each for each in archive.infolist() if each.filename.endswith("/data.pkl")]
    if len(pickles) != 1:
        raise NotStatesError
    if pickles[0].file_size > _MAX_PICKLE_BYTES:
        raise CannotJudgeError(f"it holds over {_MAX_PICKLE_BYTES >> 20} MiB of non-tensor data")
    try:
        record = _Unpickler(archive, file, pickles[0].filename).load()
    except (KeyError, EOFError, zipfile.BadZipFile, pickle.UnpicklingError) as error:
        raise ValueError(f"its pickle is corrupt: {error}") from error
    except (TypeError, AttributeError, IndexError) as error:
        raise CannotJudgeError(
            "it holds objects other than tensors, which ehs-repro does not unpickle"
        ) from error
    if not isinstance(record, dict):
        raise NotStatesError
    return record
