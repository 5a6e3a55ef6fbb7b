"""The file of a record: a ZIP archive of `record.json` and the raw little-endian bytes of its arrays."""

from __future__ import annotations

import contextlib
import json
import math
import os
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from lowering import dtypes
from xtensor._base.files import replacing, require_replaceable, user_path
from xtensor.errors import RecordError

VERSION = 1  # for each kind of record that has no version of its own
SUFFIX = ".xtr"
_FORMAT = "xtensor record"
# A manifest above this many bytes is stored uncompressed. A reader refuses one that is compressed by more than the
# ratio below, so that a small file cannot fill the memory.
_SMALL_MANIFEST = 2**25
_BEST_COMPRESSION = 50

RecordPath = str | os.PathLike[str]
JsonObject = Mapping[str, Any]  # a manifest, or an object inside one
_Record = TypeVar("_Record")
# What a broken archive raises, and what a reader raises for a manifest that lacks its fields.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, AttributeError, RuntimeError)


def require_writable(path: RecordPath) -> None:
    """Raises `RecordError` if `path` cannot be written, so that a long run fails at its start and not at its end."""
    path = user_path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    with _writing(path):
        require_replaceable(path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OSError("its folder cannot be written to")


@contextlib.contextmanager
def _writing(path: RecordPath, caller: str = "record") -> Iterator[None]:
    """Turns an error of the file system into a `RecordError`."""
    try:
        yield
    except OSError as error:
        raise RecordError(f"[{caller}] Cannot write {path}: {error.strerror or error}. Choose another path.") from None


def write_record(
    path: RecordPath,
    kind: str,
    fields: JsonObject,
    arrays: Sequence[np.ndarray],
    caller: str = "record",
    version: int = VERSION,
) -> None:
    """Writes a record. If this is interrupted, `path` holds either its old contents or the whole new record."""
    layout = [[x.dtype.name, x.shape] for x in arrays]
    manifest = {"format": _FORMAT, "version": version, "kind": kind, **fields, "arrays": layout}
    with (
        _writing(path, caller),
        replacing(user_path(path)) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        text = json.dumps(manifest, separators=(",", ":")).encode()
        compression = zipfile.ZIP_STORED if len(text) > _SMALL_MANIFEST else zipfile.ZIP_DEFLATED
        archive.writestr("record.json", text, compression)
        with archive.open("arrays.bin", "w", force_zip64=True) as member:
            for x in arrays:
                member.write(x.tobytes())


def read_record(
    path: RecordPath,
    readers: Mapping[str, Callable[[JsonObject, StoredArrays], _Record]],
    caller: str = "record",
    newest_version: int = VERSION,
) -> _Record:
    """Opens a record, and returns what the reader for its kind makes of the manifest and the arrays."""
    try:
        with zipfile.ZipFile(user_path(path)) as archive:
            manifest = _manifest(archive)
            if manifest["format"] != _FORMAT:
                raise ValueError("another format")
            kind = manifest["kind"]
            version = manifest["version"]
            if kind not in readers:
                raise RecordError(
                    f"[{caller}] {path} is a {kind} record, where a {' or '.join(readers)} record is needed."
                )
            if version not in range(1, newest_version + 1):
                raise RecordError(
                    f"[{caller}] {path} has format version {version!r}, and this xtensor reads up to version "
                    f"{newest_version}. Upgrade xtensor, or write the record again."
                )
            return readers[kind](manifest, StoredArrays(archive, manifest["arrays"]))
    except RecordError:
        raise
    except OSError as error:
        raise RecordError(f"[{caller}] Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise RecordError(
            f"[{caller}] {path} is damaged, or is not an xtensor record ({type(error).__name__}: {error}). "
            "Copy it as a binary file, or write it again."
        ) from None


def _manifest(archive: zipfile.ZipFile) -> JsonObject:
    entry = archive.getinfo("record.json")
    if entry.file_size > max(_SMALL_MANIFEST, _BEST_COMPRESSION * entry.compress_size):
        raise ValueError(f"its manifest would unpack to {entry.file_size:,} bytes")
    return json.loads(archive.read(entry))


class StoredArrays:
    """An open archive's arrays. A reader checks their `types` against its manifest before it has them unpacked."""

    def __init__(self, archive: zipfile.ZipFile, layout: Sequence[tuple[str, Sequence[int]]]) -> None:
        self._archive = archive
        self.types = [(dtypes.BY_NAME[name].dtype, tuple(shape)) for name, shape in layout]
        self._sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in self.types]
        has_negative_size = any(size < 0 for size in self._sizes)
        if has_negative_size or sum(self._sizes) != archive.getinfo("arrays.bin").file_size:
            raise ValueError("the arrays do not have the listed size")

    def unpack(self) -> list[np.ndarray]:
        arrays = []
        with self._archive.open("arrays.bin") as member:  # reading to the end verifies the checksum
            for (dtype, shape), size in zip(self.types, self._sizes):
                arrays.append(np.frombuffer(member.read(size), dtype).reshape(shape))
        return arrays
