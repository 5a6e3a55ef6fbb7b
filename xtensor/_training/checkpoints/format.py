"""The file format: safetensors, with a JSON manifest under the metadata key "xtensor".

The manifest is `{"version": 1, "metadata": {...}, "leaves": {name: entry}}`. An array's entry has its `dtype`,
`shape`, `weak` and the `crc32` of its bytes. A complex array is stored with a last axis for its two parts, and a
float0 one not at all. A Python scalar or string is in its entry alone, as `python` (its type) and `value`. The
metadata key "xtensor_crc32", which the first release did not write, has the manifest's own checksum.
"""

from __future__ import annotations

import contextlib
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from xtensor.errors import CheckpointError

VERSION = 1
PYTHON_TYPES = (bool, int, float, complex, str)
_MANIFEST, _MANIFEST_CHECKSUM = "xtensor", "xtensor_crc32"
_LONGEST_HEADER = 100_000_000  # the limit of safetensors
_STORED_DTYPES = {dtype.stored_name: dtype for dtype in (*dtypes.DEVICE_DTYPES, *dtypes.FLOAT8S)}
# Each type's writer and reader. Text keeps ints of any size, infinities and NaN within strict JSON.
_SPELLINGS: dict[str, Any] = {
    "bool": (bool, bool),
    "int": (hex, lambda text: int(text, 16)),
    "float": (float.hex, float.fromhex),
    "complex": (complex.__repr__, complex),
    "str": (str.__str__, str),
}


class Array(NamedTuple):
    data: np.ndarray
    weak: bool


def _checksum(data: np.ndarray) -> int:
    return zlib.crc32(data.reshape(-1).view(np.uint8).data)


def write(path: Path, leaves: dict[str, Any], metadata: dict[str, Any]) -> None:
    """Each leaf is an `Array`, or of one of `PYTHON_TYPES`."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    arrays: dict[str, np.ndarray] = {}
    entries: dict[str, dict[str, Any]] = {}
    for name, leaf in leaves.items():
        if not isinstance(leaf, Array):
            kind = next(kind.__name__ for kind in PYTHON_TYPES if isinstance(leaf, kind))
            entries[name] = {"python": kind, "value": _SPELLINGS[kind][0](leaf)}
            continue
        data = np.asarray(leaf.data, leaf.data.dtype.newbyteorder("="), order="C")
        dtype = dtypes.BY_NUMPY[data.dtype]
        entries[name] = {"dtype": dtype.name, "shape": data.shape, "weak": leaf.weak}
        if dtype is not dtypes.float0:
            arrays[name] = data[..., None].view(dtype.component.dtype) if dtype.kind == "c" else data
            entries[name]["crc32"] = _checksum(data)
    manifest = json.dumps({"version": VERSION, "metadata": metadata, "leaves": entries})
    header = {_MANIFEST: manifest, _MANIFEST_CHECKSUM: str(zlib.crc32(manifest.encode()))}
    try:
        save_file(arrays, path, header | {"format": "pt"})  # transformers 4 refuses a file without it
    except SafetensorError as error:
        raise OSError(str(error)) from None
    _sort_metadata(path)


def _sort_metadata(path: Path) -> None:
    """safetensors writes its keys in a random order, and equal checkpoints should be equal files."""
    with path.open("r+b") as file:
        header = file.read(int.from_bytes(file.read(8), "little")).decode()
        start = header.index("{", 1)
        metadata, stop = json.JSONDecoder().raw_decode(header, start)
        file.seek(8 + start)
        file.write(json.dumps(metadata, separators=(",", ":"), sort_keys=True).ljust(stop - start).encode())


class Reader:
    """An open file, whose arrays are read one at a time."""

    def __init__(self, caller: str, path: Path, file: Any) -> None:
        self._caller, self._path, self._file = caller, path, file
        self.metadata: dict[str, Any] = file.metadata() or {}
        self._entries: dict[str, Any] | None = None
        checksum = self.metadata.get(_MANIFEST_CHECKSUM)
        if checksum not in (None, str(zlib.crc32(self.metadata.get(_MANIFEST, "").encode()))):
            raise self.error("is damaged: its manifest is not what was saved. Use another copy.")
        if _MANIFEST in self.metadata:
            with self._reading("its manifest"):
                manifest = json.loads(self.metadata[_MANIFEST])
                if manifest["version"] != VERSION:
                    raise self.error(
                        f"has format version {manifest['version']!r}, and this release reads version {VERSION}. "
                        "Upgrade xtensor."
                    )
                self.metadata, self._entries = dict(manifest["metadata"]), dict(manifest["leaves"])

    def error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"[{self._caller}] {self._path} {problem}")

    @contextlib.contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        from safetensors import SafetensorError

        try:
            yield
        except CheckpointError:
            raise
        except (SafetensorError, AttributeError, LookupError, TypeError, ValueError, RecursionError):
            raise self.error(f"is damaged: {what} cannot be read. Use another copy.") from None

    def leaves(self) -> dict[str, Any]:
        """The `TensorType` of each array, and the value of each Python leaf."""
        if self._entries is None:
            return {name: self._stored_type(name) for name in self._file.keys()}  # noqa: SIM118
        found = {}
        for name, entry in self._entries.items():
            with self._reading(f"the leaf {name!r}"):
                if "python" in entry:
                    found[name] = _SPELLINGS[entry["python"]][1](entry["value"])
                else:
                    dtype = dtypes.BY_NAME[entry["dtype"]]
                    found[name] = tensor_type(tuple(entry["shape"]), dtype.weak if entry["weak"] else dtype.strong)
        return found

    def _stored_type(self, name: str) -> TensorType:
        stored = self._file.get_slice(name)
        dtype = _STORED_DTYPES.get(stored.get_dtype())
        if dtype is None:
            raise self.error(f"holds {name!r} as {stored.get_dtype()}, which is not a dtype of xtensor. Convert it.")
        return tensor_type(tuple(stored.get_shape()), dtype.strong)

    def _raw(self, name: str, type_: TensorType) -> np.ndarray:
        """safetensors looks for its 8-bit floats in NumPy, which has none."""
        with open(self._path, "rb") as file:
            start, stop = json.loads(file.read(int.from_bytes(file.read(8), "little")))[name]["data_offsets"]
            return np.fromfile(file, np.uint8, stop - start, offset=start).view(type_.dtype.dtype).reshape(type_.shape)

    def read(self, name: str, type_: TensorType) -> np.ndarray:
        with self._reading(f"the leaf {name!r}"):
            if type_.dtype is dtypes.float0:
                return np.zeros(type_.shape, type_.dtype.dtype)
            data = self._raw(name, type_) if type_.dtype.storage_only else self._file.get_tensor(name)
            if self._entries is None:
                return data
            if _checksum(data) != self._entries[name]["crc32"] or data.dtype != type_.dtype.component.dtype:
                raise self.error(f"is damaged: the leaf {name!r} is not what was saved. Use another copy.")
            return data.view(type_.dtype.dtype).reshape(type_.shape)


class _Shards(Reader):
    """The files that an index in Hugging Face's layout names, as one."""

    def __init__(self, caller: str, path: Path, files: contextlib.ExitStack) -> None:
        self._caller, self._path = caller, path
        with self._reading("its weight_map"):
            index = json.loads(path.read_bytes())
            self.metadata, homes = dict(index.get("metadata") or {}), dict(index["weight_map"])
            names = list(dict.fromkeys(homes.values()))
            if strays := [name for name in names if Path(name).name != name or name.endswith(".json")]:
                raise self.error(f"names {strays[0]!r}, but a shard is a safetensors file beside the index.")
        shards = {name: files.enter_context(reading(caller, path.with_name(name))) for name in names}
        held = {name: shard.leaves() for name, shard in shards.items()}
        for leaf, name in homes.items():
            if leaf not in held[name]:
                raise self.error(f"puts {leaf!r} in {name}, which does not hold it. Download both again.")
        self._leaves = {leaf: (held[name][leaf], shards[name]) for leaf, name in homes.items()}

    def leaves(self) -> dict[str, Any]:
        return {name: stored for name, (stored, _) in self._leaves.items()}

    def read(self, name: str, type_: TensorType) -> np.ndarray:
        return self._leaves[name][1].read(name, type_)


@contextlib.contextmanager
def reading(caller: str, path: Path) -> Iterator[Reader]:
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as raw:  # for Python's own errors, which name the file
        start = raw.read(64)
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"[{caller}] {path} is a Git LFS pointer, and not the file itself. Run `git lfs pull`.")
    if path.name.endswith(".index.json"):
        with contextlib.ExitStack() as files:
            yield _Shards(caller, path, files)
        return
    try:
        file = safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        problem = _truncation(path) or f"is not a safetensors file ({error}). Pickles are never read: convert them."
        raise CheckpointError(f"[{caller}] {path} {problem}") from None
    with file:
        yield Reader(caller, path, file)


def _truncation(path: Path) -> str | None:
    """Where a file was cut short, if it was. safetensors does not say."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(length) if length <= _LONGEST_HEADER else None
    advice = "Copy or download it again."
    if header is None or header[:1] not in b"{":
        return None
    if size < 8 + length:
        return f"is truncated: it ends after {size} bytes, inside its header. {advice}"
    with contextlib.suppress(LookupError, TypeError, ValueError, RecursionError):
        ends = {name: 8 + length + x["data_offsets"][1] for name, x in json.loads(header).items() if "shape" in x}
        first = min((name for name in ends if ends[name] > size), key=ends.__getitem__)
        return f"is truncated: it has {size} of {max(ends.values())} bytes, and ends in the leaf {first!r}. {advice}"
    return None
