"""Keys, and the raw bits that they give."""

from __future__ import annotations

import math
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, Shape, tensor_type
from xtensor._core.context import as_library, library
from xtensor._core.lengths import for_any_lengths
from xtensor._core.operands import OPERAND_TYPES, as_tensor, dtype_or_default
from xtensor._core.tensor import Tensor, check_fits
from xtensor._ops.base import broadcast_shapes_of, to_shape
from xtensor._ops.primitives import broadcast, cast, filled, reshaped
from xtensor._ops.ranges import iota
from xtensor._ops.threefry import threefry_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError

_KINDS = {"u": "an unsigned integer", "iu": "an integer", "f": "a real floating", "fc": "a floating"}
_WORD, _DOUBLE_WORD = dtypes.uint32.strong, dtypes.uint64.strong


def to_key(name: str, key: Any) -> Tensor:
    found = as_tensor(key, name) if isinstance(key, OPERAND_TYPES) else None
    if found is None or found.dtype is not dtypes.uint32 or found.shape[-1:] != (2,):
        given = repr(key) if found is None or isinstance(key, int) else f"a {found._value.type} tensor"
        raise ArgumentError(f"[{name}] Expected a key, but got {given:.60}. Make one with xt.random.key(seed).")
    if found.ndim > 1:
        raise ShapeError(f"[{name}] Expected one key, but got {found.shape[:-1]} of them. Index them, or use xt.vmap.")
    return found


def to_dtype(name: str, dtype: Any, kinds: str) -> DType:
    found = dtype_or_default(dtype, name, kinds[0])
    if found.kind not in kinds:
        raise DTypeError(f"[{name}] dtype must be {_KINDS[kinds]} dtype, not {found}.")
    return found


@for_any_lengths
def sample_shape(name: str, shape: Any, *parameters: Shape) -> Shape:
    """The shape of a sample. Without one, it is that of the distribution's parameters."""
    needed = broadcast_shapes_of(name, parameters)
    found = needed if shape is None else to_shape(name, shape)
    if broadcast_shapes_of(name, [found, needed]) != found:
        raise ShapeError(f"[{name}] Parameters of shape {needed} do not broadcast to shape={found}.")
    if math.prod(found) > 2**40:
        raise ShapeError(f"[{name}] Shape {found} is past the limit of 2**40 elements.")
    return found


def _integer(name: str, what: str, value: Any) -> Tensor:
    found = as_tensor(value, name) if isinstance(value, OPERAND_TYPES) else None
    if found is None or found.dtype.kind not in "iu" or found.ndim:
        given = found._value.type if found is not None else type(value).__name__
        raise ArgumentError(f"[{name}] {what} must be one integer, not a {given}. Use xt.vmap for several.")
    return found


def _words(packed: Tensor) -> tuple[Tensor, Tensor]:
    return cast(packed >> 32, _WORD), cast(packed, _WORD)


def _unpacked(packed: Tensor) -> Tensor:
    """Keys from uint64 values. One shift makes both words, so that the cipher has a single user to fuse into."""
    return cast(reshaped(packed, (*packed.shape, 1)) >> (32 - 32 * iota((2,), dtypes.uint64)), _WORD)


def _blocks(key: Tensor, shape: Shape) -> Tensor:
    """Enciphers each element's row-major position. Counting along each axis lets a sharded sample stay sharded."""
    counter = dtypes.uint32 if math.prod(shape) < 2**32 else dtypes.uint64
    position = filled(tensor_type((), counter.strong), 0)
    for axis, length in enumerate(shape if math.prod(shape) else ()):
        steps = iota(shape, counter, axis)
        position = position * length + steps if axis else steps
    position = broadcast(position, shape)
    return threefry_op(key[0], key[1], *(_words(position) if counter.bits == 64 else (0, position)))


@fused("shape", "dtype")
def raw_bits(key: Tensor, shape: Shape, dtype: DType) -> Tensor:
    blocks = _blocks(key, shape)
    if dtype.bits == 64:
        return blocks
    high, low = _words(blocks)
    return cast(high ^ low, dtype.strong)


@fused("shape")
def subkeys(key: Tensor, shape: Shape) -> Tensor:
    return _unpacked(_blocks(key, shape))


@fused()
def _seeded(seed: Tensor) -> Tensor:
    own = seed._value.type.dtype
    # By way of the unsigned dtype of its own width, so that a narrow negative seed leaves the high word zero.
    return _unpacked(cast(cast(cast(seed, own.strong), dtypes.sized("u", max(own.bits, 32)).strong), _DOUBLE_WORD))


@fused()
def _folded(key: Tensor, data: Tensor) -> Tensor:
    return _unpacked(threefry_op(key[0], key[1], 0, cast(data, _WORD)))


@library
def key(seed: Any) -> Tensor:
    """The key for an integer seed: a uint32 tensor of shape (2,). A Python int may have up to 64 bits."""
    return _seeded(_integer("random.key", "The seed", seed))


def split(key: Any, num: Any = 2) -> Tensor:
    """`num` new keys, stacked. `num` may be a shape."""
    return subkeys(to_key("random.split", key), sample_shape("random.split", to_shape("random.split", num)))


def fold_in(key: Any, data: Any) -> Tensor:
    """A new key for each 32-bit integer `data`, such as a step number."""
    if isinstance(data, int):
        check_fits("random.fold_in", data, dtypes.uint32)
    with as_library():
        return _folded(to_key("random.fold_in", key), _integer("random.fold_in", "data", data))


def bits(key: Any, shape: Any = (), dtype: Any = None) -> Tensor:
    """Uniformly random bits, as unsigned integers."""
    name = "random.bits"
    return raw_bits(to_key(name, key), sample_shape(name, shape), to_dtype(name, dtype, "u"))
