"""`save` and `load`: between pytrees on devices and the leaves of a file."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from xtensor._base.files import replacing, user_path
from xtensor._core.context import eagerly
from xtensor._core.operands import from_numpy
from xtensor._core.placement import Placement, requested_placement
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, read, wrap
from xtensor._core.values import Buffer, innermost
from xtensor._ops.primitives import cast
from xtensor._pjrt import Mesh, Sharding
from xtensor._training.checkpoints import format
from xtensor._training.checkpoints.format import PYTHON_TYPES, Array, Reader
from xtensor._training.checkpoints.names import named_leaves
from xtensor._transforms.flat import ShapeDtypeStruct
from xtensor._transforms.sharding import shard
from xtensor.errors import ArgumentError, CheckpointError

__all__ = ["load", "load_metadata", "save"]

_NUMPY = (np.ndarray, np.generic)
_NAMES_SHOWN = 5


def _to_path(caller: str, path: Any) -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise ArgumentError(f"[{caller}] The first argument is the file's path, but it is a {type(path).__name__}.")
    return user_path(path)


def _to_json(value: Any) -> Any:
    """A copy in JSON's own types."""
    if isinstance(value, dict):
        if not all(isinstance(key, str) for key in value):
            raise ArgumentError("[save] The keys in metadata must be strings, or JSON would change them.")
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, (Tensor, *_NUMPY)):
        value = value.tolist()
    try:
        return json.loads(json.dumps(value))
    except TypeError:
        raise ArgumentError(f"[save] metadata holds a {type(value).__name__}, which JSON cannot store.") from None


def _on_host(name: str, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        if mesh := _shared_mesh(leaf):
            leaf = shard(leaf, mesh)
        data = read(f"save of {name!r}", innermost(leaf._value))
        return data.item() if leaf._value.type.scalar else Array(data, leaf.weak_type)
    if isinstance(leaf, _NUMPY) and not isinstance(leaf, np.ma.MaskedArray | str):
        if leaf.dtype.newbyteorder("=") not in dtypes.BY_NUMPY:
            raise ArgumentError(f"[save] The leaf {name!r} has dtype {leaf.dtype}, which is not a dtype of xtensor.")
        return Array(np.asarray(leaf), False)
    if isinstance(leaf, PYTHON_TYPES):
        return leaf
    raise ArgumentError(
        f"[save] The leaf {name!r} is a {type(leaf).__name__}. Only tensors, NumPy arrays, numbers and strings are "
        "stored. Leave it out, or register its class with xt.tree.register_node."
    )


def save(path: Any, tree: Any, metadata: dict[str, Any] | None = None) -> None:
    """Writes the leaves of `tree`, and JSON `metadata`, to a safetensors file.

    The file is replaced atomically: if the process is killed or the disk fills, the previous one stays whole.
    If `tree` is on a mesh of several processes, each must call this, and the first writes.

    >>> xt.save("weights.safetensors", {"w": xt.ones(2)})
    >>> xt.load("weights.safetensors")["w"].tolist()
    [1.0, 1.0]
    """
    from xtensor import distributed

    path = _to_path("save", path)
    if not isinstance(metadata, dict | None):
        raise ArgumentError(f"[save] metadata must be a dict, not a {type(metadata).__name__}.")
    metadata = _to_json(metadata or {})
    leaves, _ = named_leaves("save", tree)
    mesh = next(filter(None, map(_shared_mesh, leaves.values())), None)
    writes = mesh is None or min(device.process_index for device in mesh.devices) == distributed.process_index()
    for name, leaf in leaves.items():
        fetched = _on_host(name, leaf)  # every process takes part in each transfer, but only one keeps the data
        leaves[name] = fetched if writes else None
    problem = None
    if writes:
        try:
            with replacing(path) as draft:
                format.write(draft, leaves, metadata)
        except OSError as error:
            problem = str(error)
    if mesh is not None and _any_process(mesh, problem is not None):
        problem = problem or "the process that writes it failed"
    if problem is not None:
        raise CheckpointError(f"[save] {path} cannot be written, and is left as it was: {problem}.")


def _shared_mesh(leaf: Any) -> Mesh | None:
    """The mesh of a leaf that other processes hold part of."""
    sharding = leaf.sharding if isinstance(leaf, Tensor) else None
    return sharding.mesh if isinstance(sharding, Sharding) and not sharding.is_local else None


def _any_process(mesh: Mesh, flag: bool) -> bool:
    """Waits for each process of `mesh`. Each fills the elements on its own devices."""
    with eagerly():
        return bool(np.asarray(shard(shard(np.full(mesh.size, flag), mesh, tuple(mesh.shape)), mesh)).any())


def load_metadata(path: Any) -> dict[str, Any]:
    """The `metadata` that a file was saved with. No tensor is read."""
    with format.reading("load_metadata", _to_path("load_metadata", path)) as reader:
        return reader.metadata


def load(path: Any, like: Any = None, device: Any = None) -> Any:
    """Reads a safetensors file, or the shards that an index names, as a flat dict or with the structure of `like`.

    The leaves of `like` (tensors, arrays, numbers or `ShapeDtypeStruct`s) must match the file in name, shape and
    dtype. Each result goes where that leaf lives, unless `device` says otherwise.
    """
    default = requested_placement(device, local.state.settings)
    with format.reading("load", _to_path("load", path)) as reader:
        stored = reader.leaves()
        if like is None:
            return {name: _restore(reader, name, leaf, None, default) for name, leaf in stored.items()}
        models, treedef = named_leaves("load", like)
        _check_names(reader, stored, models)
        for name, model in models.items():
            _check_leaf(reader, name, stored[name], model)
        if device is not None:  # it overrides where each leaf of `like` lives
            models = dict.fromkeys(models)
        return treedef.unflatten([_restore(reader, name, stored[name], x, default) for name, x in models.items()])


def _restore(reader: Reader, name: str, stored: Any, model: Any, placement: Placement) -> Any:
    if not isinstance(stored, TensorType):
        return stored
    data = reader.read(name, stored)
    if isinstance(model, _NUMPY):
        return data[()] if isinstance(model, np.generic) else data
    if isinstance(model, Tensor) and isinstance(value := innermost(model._value), Buffer):
        placement = value.spec.placement
    tensor = wrap(from_numpy(data, f"load of {name!r}", placement))
    with eagerly():
        return cast(tensor, tensor.dtype.weak) if stored.weak else tensor


def _check_names(reader: Reader, stored: dict[str, Any], models: dict[str, Any]) -> None:
    import difflib

    missing, extra = [name for name in models if name not in stored], [name for name in stored if name not in models]
    sides = {"the file": missing, "`like`": extra}
    problems = [f"{side} has no {_listed(names)}" for side, names in sides.items() if names]
    if problems:
        close = difflib.get_close_matches(missing[0], extra, 1) if missing else []
        fix = f"Was {close[0]!r} renamed to {missing[0]!r}?" if close else "Without `like`, it loads as a flat dict."
        raise reader.error(f"does not match `like`: {', and '.join(problems)}. {fix}")


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" or {more} more" if more > 0 else "")


def _check_leaf(reader: Reader, name: str, stored: Any, model: Any) -> None:
    if isinstance(model, (Tensor, ShapeDtypeStruct, *_NUMPY)) and not isinstance(model, str):
        dtype = np.dtype(model.dtype).newbyteorder("=")
        wanted, described = dtypes.BY_NUMPY.get(dtype), f"{dtype.name}{list(model.shape)}"
        if isinstance(stored, TensorType):
            matches = stored.shape == model.shape and stored.dtype is wanted
        else:
            matches = not model.shape and _kind(stored) == "number"
    else:
        # A number that has been through `jit` is a 0-d tensor, so either stands for the other.
        described, matches = type(model).__name__, _kind(model) is not None and _kind(model) == _kind(stored)
    if not matches:
        held = f"{stored.dtype}{list(stored.shape)}" if isinstance(stored, TensorType) else type(stored).__name__
        raise reader.error(
            f"does not match `like`: the leaf {name!r} is {held} in the file, but {described} in `like`. "
            "Build `like` as the saved tree was built, and convert after loading."
        )


def _kind(scalar: Any) -> str | None:
    """What a Python leaf is matched by. Any number stands for any other, as a total that starts at 0 needs."""
    if isinstance(scalar, TensorType):
        return None if scalar.shape else "number"
    return "text" if isinstance(scalar, str) else "number" if isinstance(scalar, PYTHON_TYPES) else None
