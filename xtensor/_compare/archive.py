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

VERSION = 1
SUFFIX = ".xtr"
_FORMAT = "xtensor record"
_SMALL_MANIFEST, _BEST_COMPRESSION = 2**25, 50  # bytes; and how far a larger one may have been packed
_Record = TypeVar("_Record")
# What a broken archive raises, and what a reader raises for a manifest that lacks its fields.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, AttributeError, RuntimeError)


def require_writable(path: Any) -> None:
    """Refuses a path before a long run, rather than after it."""
    path = user_path(path)
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    with _writing(path):
        require_replaceable(path)
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise OSError("its folder cannot be written to")


@contextlib.contextmanager
def _writing(path: Any, caller: str = "record") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RecordError(f"[{caller}] Cannot write {path}: {error.strerror or error}. Choose another path.") from None


def write_record(
    path: Any, kind: str, fields: Mapping[str, Any], arrays: Sequence[np.ndarray], caller: str = "record"
) -> None:
    """`path` holds the old record or the whole new one, whenever this is interrupted."""
    layout = [[x.dtype.name, x.shape] for x in arrays]
    manifest = {"format": _FORMAT, "version": VERSION, "kind": kind, **fields, "arrays": layout}
    with _writing(path, caller), replacing(path) as draft, zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as archive:
        text = json.dumps(manifest, separators=(",", ":")).encode()
        archive.writestr("record.json", text, zipfile.ZIP_STORED if len(text) > _SMALL_MANIFEST else None)
        with archive.open("arrays.bin", "w", force_zip64=True) as member:
            for x in arrays:
                member.write(x.tobytes())


def read_record(
    path: Any, readers: Mapping[str, Callable[[Any, list[np.ndarray]], _Record]], caller: str = "record"
) -> _Record:
    """Gives the manifest and the arrays to the reader for the record's kind."""
    try:
        with zipfile.ZipFile(user_path(path)) as archive:
            manifest = _manifest(archive)
            if manifest["format"] != _FORMAT:
                raise ValueError("another format")
            if manifest["version"] != VERSION:
                raise RecordError(
                    f"[{caller}] {path} has format version {manifest['version']!r}, and this xtensor reads version "
                    f"{VERSION}. Upgrade xtensor, or write the record again."
                )
            if manifest["kind"] not in readers:
                raise RecordError(
                    f"[{caller}] {path} is a {manifest['kind']} record, "
                    f"where a {' or '.join(readers)} record is needed."
                )
            return readers[manifest["kind"]](manifest, _arrays(archive, manifest["arrays"]))
    except RecordError:
        raise
    except OSError as error:
        raise RecordError(f"[{caller}] Cannot read {path}: {error.strerror or error}.") from None
    except _DAMAGE as error:
        raise RecordError(
            f"[{caller}] {path} is damaged, or is not an xtensor record ({type(error).__name__}: {error}). "
            "Copy it as a binary file, or write it again."
        ) from None


def _manifest(archive: zipfile.ZipFile) -> Any:
    entry = archive.getinfo("record.json")
    if entry.file_size > max(_SMALL_MANIFEST, _BEST_COMPRESSION * entry.compress_size):
        raise ValueError(f"its manifest would unpack to {entry.file_size:,} bytes")
    return json.loads(archive.read(entry))


def _arrays(archive: zipfile.ZipFile, layout: Sequence[Any]) -> list[np.ndarray]:
    types = [(dtypes.BY_NAME[name].dtype, tuple(shape)) for name, shape in layout]
    sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in types]
    if min(sizes, default=0) < 0 or sum(sizes) != archive.getinfo("arrays.bin").file_size:
        raise ValueError("the arrays do not have the listed size")
    with archive.open("arrays.bin") as member:  # reading to the end verifies the checksum
        return [np.frombuffer(member.read(size), dtype).reshape(shape) for (dtype, shape), size in zip(types, sizes)]
