"""Devices, and moving tensors between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType
from lowering.expand import control, sharding
from lowering.ir.promotion import Promotion
from xtensor import _pjrt, tree
from xtensor._core import placement
from xtensor._core.op import Typing
from xtensor._core.operands import ForeignArray, as_tensor, from_numpy, host_array
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Buffer, innermost
from xtensor._ops.base import LinearOp, Stackable
from xtensor._ops.primitives import Identity, committed_device
from xtensor._ops.promote import settled

__all__ = ["block_until_ready", "device_put", "devices"]


class _Transfer(LinearOp, Stackable):
    """Commits its operand to `device`. Under `jit` that decides where the whole program runs."""

    aliases_operand = True

    def infer(self, promotion: Promotion, x: TensorType, device: _pjrt.Device) -> Typing:
        return Typing([x])

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, device: _pjrt.Device) -> Any:
        return [to_device(cotangent, committed_device(x))]


class _Shard(LinearOp):
    """Splits its operand as the sharding `device` says. Under `jit` that is a constraint, which leaves open the
    first `mapped` axes, those that `vmap` added."""

    aliases_operand = True

    def infer(self, promotion: Promotion, x: TensorType, device: _pjrt.Sharding, mapped: int) -> Typing:
        device.shard_shape(x.shape)
        return Typing([x])

    def vjp(self, cotangent: Tensor, wanted: Sequence[bool], out: Tensor, x: Tensor, **params: Any) -> Any:
        home = committed_device(x)
        return [self(cotangent, **params) if home is None else to_device(cotangent, home)]

    def batch(self, batched: Sequence[bool], x: Tensor, device: _pjrt.Sharding, mapped: int) -> Tensor:
        return self(x, device=_pjrt.Sharding(device.mesh, None, *device.axes), mapped=mapped + 1)


class _Copy(Identity, Stackable):
    """Its result has memory of its own, which matters only to donation."""

    def infer(self, promotion: Promotion, x: TensorType) -> Typing:
        return Typing([x])


transfer_op = _Transfer(control.transfer_op)
shard_op = _Shard(sharding.shard_op)
copy_op = _Copy(control.copy_op)


def apart_from(result: Tensor, source: Tensor) -> Tensor:
    """`result`, or a copy of it where it has the memory of `source`, so that donating either leaves the other."""
    ours, theirs = innermost(result._value), innermost(source._value)
    shares = isinstance(ours, Buffer) and isinstance(theirs, Buffer) and ours.array is theirs.array
    return copy_op(result) if shares else wrap(result._value)


def devices(kind: str | None = None) -> list[_pjrt.Device]:
    """The devices of one kind, "cpu" or "cuda", or of the default device's kind."""
    return _pjrt.devices(kind or local.state.settings.device.kind)


def to_device(x: Tensor, device: Any, /, *, stream: Any = None) -> Tensor:
    """This tensor, committed to `device`, which may also be a mesh or a sharding."""
    if device is None:
        return wrap(x._value)
    if x.dtype is dtypes.float0:
        placement.device_name(device)
        return wrap(x._value)
    target = placement.to_device(device)
    if isinstance(target, _pjrt.Sharding):
        return shard_op(settled(x), device=target, mapped=0)
    return transfer_op(settled(x), device=target)


def device_put(x: Any, device: Any = None) -> Any:
    """Puts every leaf of a pytree on `device`, committed. Without one, leaves just become tensors.

    `device` may be a mesh, a sharding, or a pytree like `x` with one of these for each leaf.
    """
    if device is None or tree.leaves(device) == [device]:
        return tree.map(lambda leaf: put(leaf, device), x)
    return tree.map(put, x, device)


def put(leaf: Any, device: Any) -> Tensor:
    """Host data goes straight to `device`."""
    if isinstance(leaf, ForeignArray) and not getattr(leaf, "weak_type", False):
        leaf = host_array(leaf)
    if device is not None and isinstance(leaf, np.ndarray | np.generic):
        leaf = wrap(from_numpy(leaf, "device_put", placement.requested_placement(device, local.state.settings)))
    return to_device(settled(as_tensor(leaf, "device_put")), device)


def block_until_ready(x: Any) -> Any:
    """Waits for every tensor in a pytree, and returns the pytree."""
    for leaf in tree.leaves(x):
        if isinstance(leaf, Tensor):
            leaf.block_until_ready()
    return x
