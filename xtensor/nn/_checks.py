"""Argument checks and casts that the functions and layers share."""

from __future__ import annotations

import math
import numbers
from typing import Any

from lowering.dtypes import Shape
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_integer, to_integers
from xtensor._ops.primitives import broadcasts_to, cast
from xtensor._ops.promote import promoted, settled
from xtensor.errors import ArgumentError, DTypeError, ShapeError


def floats(name: str, *operands: Any) -> list[Any]:
    """The operands in one real floating dtype, under the user's promotion mode. All but the first may be None."""
    first, *rest = operands
    tensors = iter(promoted(name, first, *[x for x in rest if x is not None], accepts="f", lift="f"))
    return [None if x is None else next(tensors) for x in operands]


def integers(name: str, what: str, x: Any) -> Tensor:
    x = settled(as_tensor(x, name))
    if x.dtype.kind not in "iu":
        raise DTypeError(f"[{name}] {what} must be integers, not {x.dtype}. Cast them with xt.astype(x, xt.int32).")
    return x


def boolean_mask(name: str, mask: Any, shape: Shape) -> Tensor | None:
    if mask is None:
        return None
    mask = as_tensor(mask, name)
    if mask.dtype.kind != "b":
        raise DTypeError(
            f"[{name}] The mask must be boolean, True where an element counts, not {mask.dtype}. Use != 0."
        )
    require_broadcast(name, "The mask", mask, shape)
    return mask


def require_broadcast(name: str, what: str, x: Tensor | None, shape: Shape) -> None:
    if x is not None and not broadcasts_to(x.shape, shape):
        raise ShapeError(
            f"[{name}] {what} has shape {x.shape}, which does not broadcast to {shape}. "
            "Counting from the last axis, each length must be equal or 1."
        )


def require_features(name: str, x: Tensor, features: int) -> None:
    if x.shape[-1:] != (features,):
        raise ShapeError(f"[{name}] The last axis must have length {features}, but the input has shape {x.shape}.")


def positive(name: str, what: str, value: Any) -> int:
    number = to_integer(name, what, value)
    if number < 1:
        raise ArgumentError(f"[{name}] {what} must be at least 1, not {number}.")
    return number


def per_axis(name: str, what: str, value: Any, count: int) -> Shape:
    """One positive integer for each of `count` spatial axes."""
    values = tuple([positive(name, what, n) for n in to_integers(name, what, value)])
    if max(values, default=0) >= 2**31:
        raise ArgumentError(f"[{name}] {what} is {values}, past the limit of 2**31 - 1.")
    if len(values) not in (1, count):
        raise ArgumentError(f"[{name}] {what} is {values} for {count} spatial axes. Give one number, or one for each.")
    return values * (count // len(values))


def number_within(name: str, what: str, value: Any, high: float = math.inf) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) <= high:
        raise ArgumentError(f"[{name}] {what} must be a Python number from 0 to {high}, not {value!r}.")
    return float(value)


def wide(x: Tensor) -> Tensor:
    """`x` in at least float32."""
    dtype = x.dtype.accumulator
    return x if dtype is x.dtype else cast(x, dtype.strong)


def like(x: Tensor, model: Tensor) -> Tensor:
    """`x` in the dtype of `model`."""
    return cast(x, model._value.type.element)
