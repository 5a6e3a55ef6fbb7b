"""Pads arguments and trims results, outside any program. On the CPU that is a copy, and compiles nothing."""

from __future__ import annotations

import numpy as np

from lowering.dtypes import Shape, TensorType
from xtensor import _pjrt
from xtensor._core.context import Scope
from xtensor._core.operands import canonical_array, to_value
from xtensor._core.placement import Placement, Spec, placement_on, requested_placement
from xtensor._core.state import local
from xtensor._core.tensor import wrap
from xtensor._core.values import Buffer, Constant, Value
from xtensor._ops.windows import pad_op, slice_op
from xtensor.errors import ShapeError


class HostArray(Value):
    """A NumPy argument, which is padded before it is sent to its device."""

    __slots__ = ("array",)

    spec: Spec

    def __init__(self, array: np.ndarray, type_: TensorType, placement: Placement) -> None:
        self.array = array
        self.type = type_
        self.spec = placement.spec(type_)


def value_to_pad(leaf: object, name: str) -> Value:
    state = local.state
    if isinstance(leaf, np.ndarray) and leaf.ndim and leaf.itemsize and state.context is None:
        return HostArray(*canonical_array(leaf, name), requested_placement(None, state.settings))
    return to_value(leaf, name)


def blank(shape: Shape, dtype: np.dtype[np.generic]) -> np.ndarray:
    """What padding holds at first. No rule relies on it."""
    return np.zeros(shape, dtype)


def copies_on_host(placement: Placement) -> bool:
    device = placement.device
    return device.kind == "cpu" and (isinstance(device, _pjrt.Device) or device.is_local)


def resized(name: str, value: Value, shape: Shape) -> Value:
    """`value`, padded or trimmed to `shape`. It keeps its place, and the checks that it rests on."""
    if value.type.shape == shape and type(value) is not HostArray:
        return value
    type_ = value.type.with_shape(shape)
    if isinstance(value, Constant):
        return Constant(type_, value.number)
    assert isinstance(value, Buffer | HostArray)
    placement = _placement_for(value.spec.placement, shape)
    try:
        if isinstance(value, HostArray):
            return Buffer(placement.spec(type_), _pjrt.upload(_resized_array(value.array, shape), placement.device))
        if not copies_on_host(placement):
            return _resized_on_device(value, shape).moved(name, placement)
        array = _resized_array(_pjrt.download(value.live_array(name)), shape)
        return Buffer(placement.spec(type_), _pjrt.upload(array, placement.device), value.pending)
    except _pjrt.XlaError as error:
        raise _pjrt.explain(error) from None


def _placement_for(placement: Placement, shape: Shape) -> Placement:
    """A tensor whose new shape does not divide among the devices of its mesh is copied to each."""
    if isinstance(placement.device, _pjrt.Sharding):
        try:
            placement.device.shard_shape(shape)
        except ShapeError:
            return placement_on(_pjrt.Sharding(placement.device.mesh), placement.committed)
    return placement


def _resized_array(array: np.ndarray, shape: Shape) -> np.ndarray:
    shared = tuple(map(slice, map(min, array.shape, shape)))
    if array[shared].shape == shape:
        return array[shared]
    padded = blank(shape, array.dtype)
    padded[shared] = array[shared]
    return padded


def _resized_on_device(value: Buffer, shape: Shape) -> Buffer:
    """One eager op, so the device need not be waited for."""
    old = value.type.shape
    origin = (0,) * len(shape)
    plain = local.state.settings.replace(debug_nans=False, debug_infs=False, checks=False)
    with Scope(None, plain.for_library, None):
        if all(new <= n for new, n in zip(shape, old)):
            result = slice_op(wrap(value), starts=origin, stops=shape, steps=(1,) * len(shape))
        else:
            result = pad_op(
                wrap(value), low=origin, high=tuple([new - n for new, n in zip(shape, old)]), interior=origin
            )
    assert isinstance(result._value, Buffer)
    return result._value
