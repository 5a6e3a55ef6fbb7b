"""Making tensors."""

from __future__ import annotations

import math
from math import e, inf, nan, pi
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Element, Shape, tensor_type
from lowering.ir import scalars
from xtensor._core import placement
from xtensor._core.context import as_library
from xtensor._core.lengths import Length, for_any_lengths, varies
from xtensor._core.operands import (
    PYTHON_KINDS,
    ForeignArray,
    as_tensor,
    default_dtype,
    dtype_or_default,
    from_numpy,
    host_array,
    numpy_dtype,
    requested_dtype,
    require_dense,
)
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, check_fits, wrap
from xtensor._core.values import Constant
from xtensor._ops.base import to_integer, to_length, to_shape
from xtensor._ops.devices import apart_from, copy_op, device_put, to_device
from xtensor._ops.dtype_functions import cast_as_asked
from xtensor._ops.primitives import broadcast, cast, filled, full_op, where_op
from xtensor._ops.promote import settled
from xtensor._ops.ranges import diagonal_offsets, iota
from xtensor._ops.shapes import stack
from xtensor._ops.windows import count_between
from xtensor._pjrt import Device
from xtensor.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "arange", "array", "asarray", "e", "empty", "empty_like", "eye", "full", "full_like", "inf", "linspace", "nan",
    "newaxis", "ones", "ones_like", "pi", "zeros", "zeros_like",
]  # fmt: skip


def asarray(obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor from a tensor, a NumPy array, a scalar, a nested sequence or a buffer.

    Host data is always copied. A Python scalar gives a weak tensor, and anything else a strong one. With
    `copy=False` a tensor is returned itself, so that an assignment through one name shows through the other.

    >>> xt.asarray([[1, 2], [3, 4]], dtype=xt.float32).tolist()
    [[1.0, 2.0], [3.0, 4.0]]
    """
    wanted = None if dtype is None else requested_dtype(dtype, "asarray")
    if isinstance(obj, Tensor):
        result = settled(obj) if wanted is None else cast_as_asked("asarray", obj, wanted)
        result = result if device is None else to_device(result, device)
        if copy is False and (result.dtype is not obj.dtype or result.device is not obj.device):
            raise ArgumentError("[asarray] Another dtype or device needs a copy, but copy=False.")
        return obj if copy is False else copy_op(result) if copy else wrap(result._value)
    if copy is False:
        raise ArgumentError("[asarray] Host data is always copied, but copy=False. Try xt.from_dlpack.")
    if isinstance(obj, int | float | complex) and not isinstance(obj, np.generic):
        return filled_with("asarray", (), obj, wanted, device)
    if isinstance(obj, list | tuple) and holds_tensors(obj):
        parts = [asarray(part, dtype=wanted) if wanted or isinstance(part, list | tuple) else part for part in obj]
        stacked = stack(parts)
        return to_device(cast(stacked, stacked.dtype.strong), device)
    array = _from_sequence(obj, wanted) if isinstance(obj, list | tuple | range) else _from_array_like(obj)
    if array.dtype == dtypes.float0.dtype:
        return wrap(from_numpy(array, "asarray"))
    if wanted is not None and not local.state.settings.promotion.x64 and array.dtype != wanted.dtype:
        with as_library():  # so that the cast narrows the data, and x64 does not
            return asarray(array, wanted, device=device)
    result = wrap(from_numpy(array, "asarray", placement.requested_placement(device, local.state.settings)))
    return result if wanted is None else cast_as_asked("asarray", result, wanted)


def array(obj: Any, dtype: Any = None, *, copy: bool | None = True, device: Any = None) -> Tensor:
    """Like `asarray`, but a tensor is copied by default."""
    return asarray(obj, dtype, device=device, copy=copy)


def holds_tensors(items: list[Any] | tuple[Any, ...]) -> bool:
    kinds = set(map(type, items))
    if Tensor in kinds or Length in kinds or any(issubclass(kind, ForeignArray) for kind in kinds):
        return True
    nested = any(issubclass(kind, list | tuple) for kind in kinds)
    return nested and any(isinstance(item, list | tuple) and holds_tensors(item) for item in items)


def _from_array_like(obj: Any) -> np.ndarray:
    if obj is None or isinstance(obj, str | bytes | dict | set):
        raise ArgumentError(f"[asarray] A {type(obj).__name__} is not an array of numbers.")
    if isinstance(obj, np.ndarray):
        return obj
    if isinstance(obj, ForeignArray):
        return host_array(obj)
    require_dense(obj, "asarray")
    array = np.asarray(obj)
    if array.dtype == object and not array.shape:  # which is how NumPy wraps anything that it does not understand
        raise ArgumentError(
            f"[asarray] A {type(obj).__name__} is not an array of numbers. Convert it to a NumPy array or a list first."
        )
    return array


def _leaf_types(items: Any) -> set[type]:
    kinds = set(map(type, items))
    if not any(issubclass(kind, list | tuple | range) for kind in kinds):
        return kinds
    return set().union(*(_leaf_types(x) if isinstance(x, list | tuple | range) else {type(x)} for x in items))


def _from_sequence(items: Any, wanted: DType | None) -> np.ndarray:
    """Python numbers take the default width, or `wanted`, and must fit it. NumPy values keep their dtype."""
    try:
        found = np.array(items)
    except ValueError:
        raise ShapeError("[asarray] The nested sequences differ in length. Pad them to one shape.") from None
    kinds = _leaf_types(items)
    if any(issubclass(kind, np.ndarray | np.generic) for kind in kinds):
        return found
    for leaf_type in kinds:
        if not issubclass(leaf_type, int | float | complex):
            raise ArgumentError(f"[asarray] The sequence holds a {leaf_type.__name__}, which is not a number.")
    present = {next(kind for base, kind in PYTHON_KINDS.items() if issubclass(one, base)) for one in kinds}
    kind = max(present, key="bifc".index, default="f")
    dtype = wanted or default_dtype(kind)
    if kind == "c" and dtype.kind in "iuf":
        raise DTypeError(f"[asarray] A cast from complex to {dtype} would drop the imaginary part.")
    if found.dtype == object or (kind == "i" and found.dtype.kind == "f"):  # ints that NumPy cannot hold together
        exact = np.array(items, dtype=object)
        for number in exact.flat:
            check_fits("asarray", number, dtype)
        return np.array([scalars.cast(number, dtype) for number in exact.flat], dtype.dtype).reshape(exact.shape)
    for part in (found.real, found.imag) if kind == "c" else (found,):
        finite = part[np.isfinite(part)]
        for number in (finite.min().item(), finite.max().item()) if finite.size else ():
            check_fits("asarray", number, dtype)
    # NumPy's casts from float to integer are undefined out of range, and some of those to 16 bits round twice.
    exact_on_host = dtype.bits > 16 if dtype.kind in "fc" else kind in "bi" or dtype.kind == "b"
    return found.astype(dtype.dtype) if exact_on_host or wanted is None else found


def filled_with(
    name: str, shape: Shape, fill_value: Any, dtype: DType | None, device: Any, like: Tensor | None = None
) -> Tensor:
    if dtype is dtypes.float0:
        if device is not None:
            placement.device_name(device)
        if isinstance(fill_value, Tensor) or fill_value != 0:
            raise DTypeError(f"[{name}] A float0 tensor holds no data, so it can only be made by xt.zeros.")
        return wrap(Constant(tensor_type(shape, dtype.strong)))
    if dtype is not None and dtype.kind in "fc" and type(fill_value) is int:
        check_fits(name, fill_value, dtype)
        fill_value = scalars.cast(fill_value, dtype)
    value = as_tensor(fill_value, name)._value
    element: Element = dtype.strong if dtype else local.state.settings.promotion.settled(value.type.element)
    if value.type.dtype.kind == "c" and element.dtype.kind in "iuf":
        raise DTypeError(f"[{name}] A complex value does not fit {element.dtype}. Use a complex dtype.")
    if not isinstance(value, Constant) or value.type.dtype is dtypes.float0 or varies(value.number):
        return apart_from(device_put(broadcast(cast(wrap(value), element), shape), device), wrap(value))
    if value.type.scalar:
        check_fits(name, value.number, element.dtype)
    if device is None and like is not None:
        return filled(tensor_type(shape, element), value.number, like=like)
    number = Constant(tensor_type((), element.dtype.strong), scalars.cast(value.number, element.dtype))
    return full_op(wrap(number), shape=shape, element=element, device=placement.to_device(device))


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor filled with one value. Without `dtype`, a Python scalar gives a weak tensor."""
    wanted = None if dtype is None else requested_dtype(dtype, "full")
    return filled_with("full", to_shape("full", shape), fill_value, wanted, device)


def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of zeros, of the default float dtype unless another is given.

    >>> xt.zeros((1, 2), xt.int32).tolist()
    [[0, 0]]
    """
    return filled_with("zeros", to_shape("zeros", shape), 0, dtype_or_default(dtype, "zeros"), device)


def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of ones."""
    return filled_with("ones", to_shape("ones", shape), 1, dtype_or_default(dtype, "ones"), device)


def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A tensor of zeros: nothing is left undefined."""
    return filled_with("empty", to_shape("empty", shape), 0, dtype_or_default(dtype, "empty"), device)


@for_any_lengths
def _like(name: str, x: Any, fill_value: Any, dtype: Any, other_shape: Any, device: Any) -> Tensor:
    if isinstance(x, np.ndarray):  # its data is not needed
        model, shape, own = None, x.shape, numpy_dtype(x.dtype, name).strong
    else:
        model = as_tensor(x, name)
        shape, own = model.shape, model._value.type.element
    if other_shape is not None and to_shape(name, other_shape) != shape:
        shape = to_shape(name, other_shape)
        if model is not None and not isinstance(model.device, Device):  # its sharding may not fit the new shape
            model = None
    element = local.state.settings.promotion.settled(own) if dtype is None else requested_dtype(dtype, name).strong
    return cast(filled_with(name, shape, fill_value, element.dtype, device, model), element)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """A tensor filled with one value, with the shape, dtype and device of `x`."""
    return _like("full_like", x, fill_value, dtype, shape, device)


def zeros_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """Zeros with the shape, dtype and device of `x`."""
    return _like("zeros_like", x, 0, dtype, shape, device)


def ones_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """Ones with the shape, dtype and device of `x`."""
    return _like("ones_like", x, 1, dtype, shape, device)


def empty_like(x: Any, /, dtype: Any = None, *, shape: Any = None, device: Any = None) -> Tensor:
    """The same as `zeros_like`."""
    return _like("empty_like", x, 0, dtype, shape, device)


def _host_number(name: str, x: Any) -> Any:
    number = x.item() if isinstance(x, Tensor | np.ndarray | np.generic) else x
    if not isinstance(number, int | float) or (isinstance(number, float) and not math.isfinite(number)):
        raise ArgumentError(f"[{name}] Bounds and steps must be finite real numbers, not {x!r}.")
    return number


@for_any_lengths
def arange(start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None) -> Tensor:
    """`start + i * step` for each `i` that stays short of `stop`. Floats are computed in float64.

    >>> xt.arange(2, 10, 3).tolist()
    [2, 5, 8]
    """
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = (_host_number("arange", x) for x in (start, stop, step))
    if step == 0:
        raise ArgumentError("[arange] The step must not be zero.")
    whole = all(isinstance(x, int) for x in (start, stop, step))
    dtype = dtype_or_default(dtype, "arange", "i" if whole else "f")
    if whole:
        count = count_between(start, stop, step)
    else:
        steps = (stop - start) / step
        count = math.ceil(min(max(steps, 0), 2**63))
    shape = to_shape("arange", count)
    for end in (start, start + (count - 1) * step) if count != 0 else ():
        check_fits("arange", end, dtype)
    with as_library():
        if whole and dtype.kind in "iu":
            steps = iota(shape, dtype, 0, device)
            return steps if (start, step) == (0, 1) else steps * scalars.cast(step, dtype) + scalars.cast(start, dtype)
        first = start if varies(start) else float(start)
        return cast(iota(shape, dtypes.float64, 0, device) * float(step) + first, dtype.strong)


def linspace(
    start: Any, stop: Any, /, num: int = 50, *, dtype: Any = None, device: Any = None, endpoint: bool = True
) -> Tensor:
    """`num` evenly spaced numbers, computed in float64. With `endpoint`, the last is exactly `stop`."""
    num = to_length("linspace", "num", num)
    ends = [as_tensor(float(x) if type(x) is int else x, "linspace") for x in (start, stop)]
    if any(x.ndim for x in ends):
        raise ShapeError(f"[linspace] start and stop must be scalars, but have shapes {[x.shape for x in ends]}.")
    kind = "c" if any(x.dtype.kind == "c" for x in ends) else "f"
    dtype = dtype_or_default(dtype, "linspace", kind)
    with as_library():
        first, last = (cast(x, dtypes.sized(kind, 64).strong) for x in ends)
        position = iota((num,), dtypes.float64, 0, device)
        intervals = max(num - bool(endpoint), 1)
        step = (last - first) / intervals
        step = where_op(abs(step) < math.inf, step, last / intervals - first / intervals)
        values = where_op(position == 0, first, position * step + first)
        if endpoint and num > 1:
            values = where_op(position == intervals, last, values)
        return cast(values // 1 if dtype.kind in "iu" else values, dtype.strong)


def eye(n_rows: int, n_cols: int | None = None, /, k: int = 0, dtype: Any = None, *, device: Any = None) -> Tensor:
    """A matrix with ones on its `k`th diagonal."""
    shape = to_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    dtype = dtype_or_default(dtype, "eye")
    with as_library():
        return cast(diagonal_offsets(shape, device) == to_integer("eye", "k", k), dtype.strong)


newaxis = None
