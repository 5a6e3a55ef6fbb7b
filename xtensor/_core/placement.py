"""Where tensors live, and where an op with several operands runs."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable

from lowering.dtypes import TensorType
from xtensor import _pjrt
from xtensor._core.settings import Settings, parse_device_name
from xtensor._core.state import local
from xtensor._pjrt import Device, Mesh, Sharding
from xtensor.errors import ArgumentError, DeviceError

DeviceLike = Device | Mesh | Sharding | str  # what a `device=` argument may be


class Placement:
    """A device, and whether a tensor was put there on purpose. Interned by `placement_on`.

    On a mesh, `device` is a sharding. `site` is what runs the programs: the device, or the sharding's mesh.
    """

    __slots__ = ("_specs", "committed", "device", "site")

    def __init__(self, device: Device | Sharding, committed: bool) -> None:
        self.device = device
        self.site: Device | Mesh = device.mesh if isinstance(device, Sharding) else device
        self.committed = committed
        self._specs: weakref.WeakValueDictionary[TensorType, Spec] = weakref.WeakValueDictionary()

    def spec(self, type: TensorType) -> Spec:
        found = self._specs.get(type)
        if found is None:
            found = self._specs.setdefault(type, Spec(type, self))
        return found


class Spec:
    """A buffer's type and placement as one interned object, so that dispatch needs one key for each operand."""

    __slots__ = ("__weakref__", "placement", "type")

    def __init__(self, type: TensorType, placement: Placement) -> None:
        self.type = type
        self.placement = placement


@functools.cache
def placement_on(device: Device | Sharding, committed: bool) -> Placement:
    return Placement(device, committed)


def device_name(device: object) -> tuple[str, int]:
    """Returns the kind and the index that a `device=` argument names, whether or not that device is present."""
    if isinstance(device, Mesh | Sharding):
        return device.kind, 0
    try:
        return parse_device_name(device)
    except ValueError as problem:
        raise DeviceError(f"{device!r} is not a device: {problem}.") from None


def to_device(device: object) -> Device | Sharding | None:
    """Checks and resolves a `device=` argument. A mesh stands for a copy on each of its devices."""
    if device is None or isinstance(device, Sharding):
        return device
    if isinstance(device, Device):
        if not device._is_local:
            raise DeviceError(f"This process cannot use {device} alone. Use one of xt.devices(), or a mesh.")
        return device
    if isinstance(device, Mesh):
        return Sharding(device)
    return _pjrt.clients.device_at(*device_name(device))


def mesh_devices(devices: Iterable[object] | None) -> list[Device]:
    """Resolves a mesh's `devices=` argument."""
    if devices is None:
        return _pjrt.clients.global_devices(local.state.settings.device.kind)
    if isinstance(devices, str) or not isinstance(devices, Iterable):
        raise ArgumentError(f"[Mesh] devices must be a list, such as xt.devices(), not {devices!r}.")
    found = [d if isinstance(d, Device) else _pjrt.clients.device_at(*device_name(str(d))) for d in devices]
    are_distinct = len(set(found)) == len(found)
    kinds = {device.kind for device in found}
    if not are_distinct or len(kinds) != 1 or not any(device._is_local for device in found):
        raise DeviceError(
            f"[Mesh] The devices must be distinct, of one kind, and include one of this process, but got {found}."
        )
    return found


def requested_placement(device: DeviceLike | None, settings: Settings) -> Placement:
    """Returns where a new tensor goes. Naming a `device` commits the tensor to it."""
    resolved = to_device(device)
    if resolved is None:
        return placement_on(settings.device, False)
    return placement_on(resolved, True)


def common_placement(name: str, placements: Iterable[Placement], settings: Settings) -> Placement:
    """Returns where an op runs, given its operands' placements.

    Committed operands decide, and must agree. Uncommitted operands stay where they are if they agree, and otherwise
    go to the default device.
    """
    found = list(dict.fromkeys(placements))
    committed = list({placement.site: placement for placement in found if placement.committed}.values())
    if len(committed) > 1:
        first = committed[0].site
        second = committed[1].site
        if isinstance(first, Mesh) or isinstance(second, Mesh):
            raise DeviceError(
                f"[{name}] The operands are in different places, {first} and {second}. "
                "Put them on one mesh with xt.shard(x, mesh), outside jit."
            )
        raise DeviceError(
            f"[{name}] The operands are on different devices, {first} and {second}. "
            f'Move one, for example with x.to_device("{first}").'
        )
    if committed:
        return committed[0]
    if len(found) == 1:
        return found[0]
    return placement_on(settings.device, False)
