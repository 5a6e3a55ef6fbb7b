"""`shard`, which places a pytree on a mesh."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from xtensor import tree
from xtensor._core.placement import placement_on
from xtensor._core.values import Buffer, Constant, Value
from xtensor._ops.devices import put
from xtensor._pjrt import Mesh, Sharding
from xtensor._transforms.flat import ShapeDtypeStruct, declared_type


def shard(x: Any, mesh: Mesh, /, *axes: str | Sequence[str] | None) -> Any:
    """Splits every leaf of a pytree over `mesh`. Under `jit` this constrains how XLA splits the value.

    Each of `axes` belongs to one leading dimension: the name of the mesh axis that splits it, a tuple of names, or
    None to keep it whole. With none, and for a 0-d leaf, every device gets a copy. With several processes, each
    passes the same whole value; see `xt.distributed.shard_local`.

    >>> mesh = xt.Mesh({"data": 1}, devices=xt.devices()[:1])
    >>> xt.shard(xt.ones(4), mesh, "data").device is mesh
    True
    """
    sharding = Sharding(mesh, *axes)

    def place(path: tree._Path, leaf: object) -> object:
        shape = tuple(getattr(leaf, "shape", ()))
        chosen = sharding if shape else Sharding(mesh)
        chosen._divide(shape, describe_leaf(path))
        if isinstance(leaf, ShapeDtypeStruct):
            return dataclasses.replace(leaf, sharding=chosen)
        return put(leaf, chosen)

    return tree.map_with_path(place, x)


def describe_leaf(path: tree._Path) -> str:
    return f"The leaf {tree.keystr(path)}" if path else "A tensor"


def placeholder(struct: ShapeDtypeStruct) -> Value:
    """Returns a value that stands for `struct`, as an argument that is lowered but never run."""
    type_ = declared_type(struct)
    if not isinstance(struct.sharding, Sharding):
        return Constant(type_)
    struct.sharding.shard_shape(type_.shape)  # raises if the mesh does not divide the shape
    return Buffer(placement_on(struct.sharding, True).spec(type_), None)
