"""How tensors print."""

from __future__ import annotations

import math

import numpy as np

from lowering import dtypes
from lowering.ir import scalars
from xtensor._core.context import eagerly
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Buffer, Tracer, innermost
from xtensor._pjrt import Sharding
from xtensor.errors import DonatedTensorError

_PREFIX = "Tensor("


def _elements(tensor: Tensor, prefix: str, separator: str) -> str:
    """Only the corners of a large tensor are fetched, with one spare row to stand for each gap."""
    options = np.get_printoptions()
    edge = options["edgeitems"]
    large = tensor.size > options["threshold"]
    if large:
        for axis, length in enumerate(tensor.shape):
            if length > 2 * edge + 1:
                kept = np.r_[: edge + 1, length - edge : length]
                tensor = tensor[(slice(None),) * axis + (kept,)]
    array = np.asarray(tensor)
    if tensor.dtype is dtypes.bfloat16:  # NumPy would print more digits than bfloat16 holds
        numbers = array.astype(np.float32).ravel().tolist()
        array = np.array([_shortest(x) for x in numbers]).reshape(array.shape)
    return np.array2string(array, separator=separator, prefix=prefix, threshold=0 if large else None)


def _shortest(x: float) -> float:
    """Returns the number of fewest digits that rounds to the bfloat16 `x`. Digits before the point are all kept."""
    if 100 <= abs(x) < 1e8 or not math.isfinite(x):
        return x
    rounded = (float(f"{x:.{digits}g}") for digits in range(1, 6))
    return next(number for number in rounded if scalars.cast(number, dtypes.bfloat16) == x)


def _without_data(tensor: Tensor) -> str | None:
    """Returns what to print in place of the elements, or None if the tensor has elements to print."""
    value = innermost(tensor._value)
    if isinstance(value, Tracer):
        return "<traced>"
    if isinstance(value, Buffer):
        try:
            value.live_array("repr")
        except DonatedTensorError:
            return "<donated>"
        if isinstance(tensor.sharding, Sharding) and not tensor.sharding.is_local:
            return "<partly in other processes>"
    return "<no data>" if tensor.dtype is dtypes.float0 else None


def represent(tensor: Tensor) -> str:
    placeholder = _without_data(tensor)
    parts = [_show(tensor, _PREFIX, ", ") if placeholder is None else placeholder]
    is_empty_matrix = tensor.size == 0 and tensor.ndim > 1
    is_abridged = tensor.size > np.get_printoptions()["threshold"]
    if placeholder is not None or is_empty_matrix or is_abridged:
        parts.append(f"shape={tensor.shape}")
    parts.append(f"dtype={tensor.dtype}")
    if tensor.weak_type:
        parts.append("weak_type=True")
    if isinstance(sharding := tensor.sharding, Sharding):
        parts.append(f"mesh={sharding.mesh.shape}, axes={sharding.axes}")
    elif tensor.device is not None and str(tensor.device) != "cpu:0":
        parts.append(f"device='{tensor.device}'")
    return f"{_PREFIX}{', '.join(parts)})"


def describe(tensor: Tensor) -> str:
    return represent(tensor) if _without_data(tensor) else _show(tensor, "", " ")


def _show(tensor: Tensor, prefix: str, separator: str) -> str:
    with eagerly():
        return _elements(wrap(innermost(tensor._value)), prefix, separator)
