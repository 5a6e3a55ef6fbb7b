"""Distinct elements, and membership. The two zeros are equal, and a NaN equals nothing."""

from __future__ import annotations

from typing import Any, NamedTuple

from lowering import dtypes
from lowering.dtypes import tensor_type
from xtensor._core.context import library
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.comparison import isnan
from xtensor._ops.cumulative import cumsum
from xtensor._ops.masks import flat_positions, require_known
from xtensor._ops.primitives import filled, reshaped, zeros_for
from xtensor._ops.promote import comparable, joined
from xtensor._ops.shapes import concat, ravel
from xtensor._ops.sorting import argsort, searchsorted, sort
from xtensor._transforms.jit import fused

__all__ = ["isin", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values"]

_FIX = "Call it outside the transform. Inside, xt.sort, xt.isin and xt.bincount(x, length=n) have fixed shapes"
_FEW = 16  # comparing with each of so few values is quicker than a search


class UniqueAll(NamedTuple):
    values: Tensor
    indices: Tensor
    inverse_indices: Tensor
    counts: Tensor


class UniqueCounts(NamedTuple):
    values: Tensor
    counts: Tensor


class UniqueInverse(NamedTuple):
    values: Tensor
    inverse_indices: Tensor


@fused("equal_nan")
def _groups(x: Tensor, equal_nan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The order that sorts a vector, where in that order each group of equals starts, and each element's group."""
    order = argsort(x)
    ordered = x[order]
    differs = ordered[1:] != ordered[:-1]
    if equal_nan:
        differs = differs & ~isnan(ordered[:-1])
    starts = concat([filled(tensor_type((min(x.size, 1),), dtypes.bool_.strong), True), differs])
    return order, starts, zeros_for(order).at[order].set(cumsum(starts, dtype=order.dtype) - 1)


@fused()
def _first_of_each(x: Tensor, order: Tensor, starts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    bounds = concat([starts, filled(starts._value.type.with_shape((1,)), x.size)])
    return x[order[starts]], order[starts], bounds[1:] - bounds[:-1]


@library
def _unique(name: str, x: Any, equal_nan: bool = False) -> UniqueAll:
    x = as_tensor(x, name)
    joined(name, x)
    require_known(name, x, _FIX)
    flat = ravel(x)
    order, starts, inverse = _groups(flat, equal_nan=equal_nan)
    values, indices, counts = _first_of_each(flat, order, flat_positions(name, starts, _FIX))
    return UniqueAll(values, indices, reshaped(inverse, x.shape), counts)


def unique_all(x: Any, /) -> UniqueAll:
    """The distinct `values` in sorted order, the `indices` of their first occurrences in the flattened tensor,
    the `inverse_indices` that rebuild `x` from them, and their `counts`. Each NaN is distinct."""
    return _unique("unique_all", x)


def unique_counts(x: Any, /) -> UniqueCounts:
    """The `values` and `counts` of `unique_all`."""
    found = _unique("unique_counts", x)
    return UniqueCounts(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverse:
    """The `values` and `inverse_indices` of `unique_all`."""
    found = _unique("unique_inverse", x)
    return UniqueInverse(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Tensor:
    """The `values` of `unique_all`."""
    return _unique("unique_values", x).values


def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    *,
    equal_nan: bool = True,
) -> Any:
    """NumPy's form of `unique_all`, in which all NaNs count as one value by default."""
    values, *others = _unique("unique", x, bool(equal_nan))
    asked = [other for other, wanted in zip(others, (return_index, return_inverse, return_counts)) if wanted]
    return (values, *asked) if asked else values


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Tensor:
    """Whether each element of `x1` equals some element of `x2`. Integers of any two dtypes compare exactly."""
    x1, x2 = as_tensor(x1, "isin"), as_tensor(x2, "isin")
    joined("isin", x1, x2)
    if not x1.ndim or not x2.ndim:  # a Python scalar is compared as `==` compares it
        found = (x1 == x2).any() if x2.ndim else x1 == x2
    else:
        found = _isin(x1, x2) if {x1.dtype.kind, x2.dtype.kind} <= set("iu") else _isin(*comparable("isin", x1, x2))
    return ~found if invert else found


@fused()
def _isin(x: Tensor, members: Tensor) -> Tensor:
    members = ravel(members)
    if members.size <= _FEW:
        return (x[..., None] == members).any(-1)
    if x.dtype.kind == "c":
        groups = _groups(concat([members, ravel(x)]), equal_nan=False)[2]
        members, x = groups[: members.size], reshaped(groups[members.size :], x.shape)
    members = sort(members)
    return members.at[searchsorted(members, x)].get(mode="clip") == x
