"""`shard`, which places a pytree on a mesh."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from lowering.dtypes import TensorType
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

    def place(path: Any, leaf: Any) -> Any:
        shape = tuple(getattr(leaf, "shape", ()))
        chosen = sharding if shape else Sharding(mesh)
        chosen._divide(shape, describe_leaf(path))
        return dataclasses.replace(leaf, sharding=chosen) if isinstance(leaf, ShapeDtypeStruct) else put(leaf, chosen)

    return tree.map_with_path(place, x)


def describe_leaf(path: Any) -> str:
    return f"The leaf {tree.keystr(path)}" if path else "A tensor"


def placeholder(struct: ShapeDtypeStruct) -> Value:
    """What stands for `struct` as an argument that is lowered but never run."""
    type_: TensorType = declared_type(struct)
    if not isinstance(struct.sharding, Sharding):
        return Constant(type_)
    struct.sharding.shard_shape(type_.shape)
    return Buffer(placement_on(struct.sharding, True).spec(type_), None)
