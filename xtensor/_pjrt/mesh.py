"""Grids of devices with named axes, and the ways to split a tensor over one."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from lowering.target import MeshShape, Split
from xtensor._pjrt.bindings import hlo, xla
from xtensor._pjrt.device import Device
from xtensor.errors import ArgumentError, DeviceError, ShapeError

Tile = tuple[int, ...]  # which of the parts of each split dimension a device holds


class Mesh:
    """A grid of devices with named axes, such as `Mesh({"data": 2, "model": 4})`. One size may be -1.

    `devices` fills the grid in row-major order. By default it is the first devices of the default kind, the same
    number from each process. An `abstract` mesh has no devices, and serves to compile for GPUs that are not there.
    Equal meshes are one object.
    """

    __slots__ = ("_client", "_device_list", "_handles", "_local", "_shape", "devices", "kind", "size")

    devices: tuple[Device, ...]
    kind: str
    size: int
    _shape: MeshShape
    _local: list[int]  # the positions of this process's devices
    _handles: list[Any]
    _device_list: Any
    _client: Any
    _find_devices: ClassVar[Callable[[Any], list[Device]]]  # installed by `_core`, which knows the settings

    def __new__(cls, shape: Mapping[str, int], devices: Sequence[Any] | None = None, *, abstract: bool = False) -> Mesh:
        if abstract:
            if devices is not None:
                raise ArgumentError("[Mesh] An abstract mesh has no devices. Leave out devices= or abstract=.")
            return _mesh(_parse_shape(shape, None), ())
        available = cls._find_devices(devices)
        axes = _parse_shape(shape, len(available))
        size = math.prod(length for _, length in axes)
        if size > len(available) or (devices is not None and size != len(available)):
            virtual = devices is None and available[0].kind == "cpu"
            fix = f"For virtual CPU devices, set XT_CPU_DEVICES={size}" if virtual else "Change its sizes"
            raise DeviceError(f"[Mesh] {dict(axes)} takes {size} devices, but there are {len(available)}. {fix}.")
        return _mesh(axes, tuple(available if devices is not None else _first_of_each_process(available, size)))

    @property
    def shape(self) -> dict[str, int]:
        """The size of each axis, by name."""
        return dict(self._shape)

    def _require_devices(self) -> None:
        if not self.devices:
            raise DeviceError(
                f"[Mesh] {self} holds no data and runs nothing. Shard xt.ShapeDtypeStruct objects over it, and "
                'pass those to jitted.lower(..., device="cuda").compile(target="sm_90").'
            )

    def __repr__(self) -> str:
        where = f"devices={[str(device) for device in self.devices]}" if self.devices else "abstract=True"
        return f"Mesh({self.shape}, {where})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _mesh, (self._shape, self.devices)


@functools.cache
def _mesh(shape: MeshShape, devices: tuple[Device, ...]) -> Mesh:
    mesh = object.__new__(Mesh)
    mesh._shape, mesh.devices, mesh.size = shape, devices, math.prod(size for _, size in shape)
    mesh.kind = devices[0].kind if devices else "cuda"
    mesh._local = [n for n, device in enumerate(devices) if device._is_local]
    if devices:
        mesh._handles = [device._handle for device in devices]
        mesh._device_list = xla.DeviceList(tuple(mesh._handles))
        mesh._client = devices[0]._client
    return mesh


def _parse_shape(shape: Any, available: int | None) -> MeshShape:
    try:
        sizes = {name: operator.index(size) for name, size in shape.items()}
    except (AttributeError, TypeError):
        sizes = {}
    if not sizes:
        raise ArgumentError(f'[Mesh] Expected axis names and sizes, such as {{"data": 2}}, but got {shape!r}.')
    for name in sizes:
        if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
            raise ArgumentError(f"[Mesh] {name!r} cannot name an axis. Use ASCII letters, digits and underscores.")
    unknown = [name for name, size in sizes.items() if size < 1]
    if unknown:
        if len(unknown) > 1 or sizes[unknown[0]] != -1 or available is None:
            raise ArgumentError(f"[Mesh] The sizes in {sizes} must be positive. With real devices, one may be -1.")
        others = -math.prod(sizes.values())
        if available % others:
            raise DeviceError(f"[Mesh] {available} devices do not fill {sizes}. Choose sizes that divide {available}.")
        sizes[unknown[0]] = available // others
    return tuple(sizes.items())


def _first_of_each_process(available: Sequence[Device], size: int) -> list[Device]:
    if size == len(available):
        return list(available)
    count = len({device.process_index for device in available})
    chosen = [device for device in available if device.index < size // count]
    if len(chosen) != size:
        raise DeviceError(
            f"[Mesh] {count} processes cannot each give the same number of {size} devices. "
            "Change the sizes, or choose with devices=."
        )
    return chosen


class Sharding:
    """How a tensor is split over a mesh, as in `Sharding(mesh, "data", None)`. Any `device=` takes one.

    Each of `axes` belongs to one leading dimension: the name of the mesh axis that splits it, a tuple of names,
    or None to keep it whole. The tensor is repeated along the mesh axes left out. Equal shardings are one object.
    """

    __slots__ = ("_counts", "_sharding", "_split", "_tiles", "kind", "mesh")

    mesh: Mesh
    kind: str
    _split: Split
    _counts: tuple[int, ...]  # the number of parts of each split dimension
    _tiles: list[Tile]  # in the mesh's order
    _sharding: dict[int, Any]  # jaxlib's form, by rank

    def __new__(cls, mesh: Mesh, *axes: str | Sequence[str] | None) -> Sharding:
        if not isinstance(mesh, Mesh):
            raise ArgumentError(f"[shard] Expected an xt.Mesh, but got a {type(mesh).__name__}.")
        sizes = mesh.shape
        split = [() if entry is None else entry if isinstance(entry, tuple | list) else (entry,) for entry in axes]
        names = [name for entry in split for name in entry]
        for name in names:
            if not isinstance(name, str) or name not in sizes:
                raise ArgumentError(f"[shard] The mesh has no axis {name!r}. Use None or one of {list(sizes)}.")
            if names.count(name) > 1:
                raise ArgumentError(f"[shard] The mesh axis {name!r} is named twice. It can split one dimension.")
        effective = [tuple(name for name in entry if sizes[name] > 1) for entry in split]
        while effective and not effective[-1]:
            effective.pop()
        return _sharding(mesh, tuple(effective))

    @property
    def axes(self) -> tuple[str | tuple[str, ...] | None, ...]:
        """The axes that split each leading dimension, without those of size 1. It is empty if none do."""
        return tuple(entry[0] if len(entry) == 1 else entry or None for entry in self._split)

    @property
    def is_local(self) -> bool:
        """Whether this process's own devices hold every part."""
        return {self._tiles[n] for n in self.mesh._local} == set(self._tiles)

    def shard_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that each device holds of a tensor of `shape`."""
        return self._divide(tuple(shape), "A tensor")

    def _divide(self, shape: tuple[int, ...], what: str, counts: tuple[int, ...] | None = None) -> tuple[int, ...]:
        counts = counts or self._counts
        if len(self._split) > len(shape):
            raise ShapeError(
                f"[shard] {what} of shape {shape} has too few dimensions to split as {self.axes}. "
                "Name at most one entry for each dimension."
            )
        for dimension, (length, count) in enumerate(zip(shape, counts)):
            if length % count:
                raise ShapeError(
                    f"[shard] {what} of shape {shape} cannot be split: dimension {dimension} has length {length}, "
                    f"which does not divide by the {count} devices of mesh axis {self.axes[dimension]!r}. "
                    f"Pad it to {length + -length % count}, or keep that dimension whole with None."
                )
        return tuple(map(operator.floordiv, shape, counts)) + shape[len(counts) :]

    def _for_jaxlib(self, rank: int) -> Any:
        if rank not in self._sharding:
            self._sharding[rank] = xla.GSPMDSharding(self.mesh._device_list, self._hlo(rank))
        return self._sharding[rank]

    def _hlo(self, rank: int) -> Any:
        if not self._split:
            return hlo.HloSharding.replicate()
        names, sizes = zip(*self.mesh._shape)
        used = [names.index(name) for entry in self._split for name in entry]
        order = used + [n for n in range(len(names)) if n not in used]
        counts = [*self._counts, *[1] * (rank - len(self._counts))]
        copies = self.mesh.size // math.prod(counts)
        if copies == 1:
            return hlo.HloSharding.iota_tile(counts, sizes, order)
        return hlo.HloSharding.iota_tile([*counts, copies], sizes, order, [hlo.OpSharding_Type.REPLICATED])

    def __repr__(self) -> str:
        return f"Sharding({', '.join(map(repr, (self.mesh, *self.axes)))})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _sharding, (self.mesh, self._split)


@functools.cache
def _sharding(mesh: Mesh, split: Split) -> Sharding:
    sharding = object.__new__(Sharding)
    sharding.mesh, sharding.kind, sharding._split, sharding._sharding = mesh, mesh.kind, split, {}
    sizes = mesh.shape
    sharding._counts = tuple(math.prod(sizes[name] for name in entry) for entry in split)
    points = [dict(zip(sizes, point)) for point in np.ndindex(*sizes.values())] if mesh.devices else []
    sharding._tiles = [
        tuple(functools.reduce(lambda part, name: part * sizes[name] + point[name], entry, 0) for entry in split)
        for point in points
    ]
    return sharding


def sharding_from_xla(mesh: Mesh, chosen: Any) -> Sharding | None:
    """The sharding that XLA's OpSharding `chosen` stands for, or None if it splits by part of a mesh axis."""
    found = hlo.HloSharding.from_proto(chosen)
    if found.is_replicated():
        return Sharding(mesh)
    if not found.is_tiled() or found.is_maximal():
        return None
    grid = found.tile_assignment_dimensions()
    rank = len(grid) - max(len(found.subgroup_types()), found.replicate_on_last_tile_dim())
    tiles = np.transpose(np.unravel_index(np.argsort(found.tile_assignment_devices()), grid))[:, :rank]
    # One step along a mesh axis moves along the dimension that it splits, the further the more major it is.
    steps, stride = {}, mesh.size
    for name, size in mesh._shape:
        stride //= size
        if size > 1 and tiles[stride].any():
            steps[name] = int(tiles[stride].argmax()), int(tiles[stride].max())
    major_first = sorted(steps, key=lambda name: -steps[name][1])
    sharding = Sharding(mesh, *[[name for name in major_first if steps[name][0] == n] for n in range(rank)])
    padded = [[*tile, *[0] * (rank - len(tile))] for tile in sharding._tiles]
    return sharding if padded == tiles.tolist() else None
