"""The operators and array methods of `Tensor`. The class is defined below the ops, so `xtensor` adds these to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from xtensor._core import printing
from xtensor._core.operands import OPERAND_TYPES
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer, innermost
from xtensor._ops import (
    arithmetic,
    comparison,
    creation,
    cumulative,
    devices,
    dtype_functions,
    elementary,
    indexing,
    inspection,
    interchange,
    products,
    reductions,
    shapes,
    sorting,
)
from xtensor.errors import ArgumentError

_Binary = Callable[[Any, Any], Tensor]
_ARITHMETIC: dict[str, _Binary] = {
    "add": arithmetic.add,
    "sub": arithmetic.subtract,
    "mul": arithmetic.multiply,
    "truediv": arithmetic.divide,
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": elementary.pow,
    "matmul": products.matmul,
    "and": arithmetic.bitwise_and,
    "or": arithmetic.bitwise_or,
    "xor": arithmetic.bitwise_xor,
    "lshift": arithmetic.bitwise_left_shift,
    "rshift": arithmetic.bitwise_right_shift,
    "divmod": lambda x, y: (x // y, x % y),  # type: ignore[dict-item, return-value]
}
_COMPARISONS: dict[str, _Binary] = {
    "eq": comparison.equal,
    "ne": comparison.not_equal,
    "lt": comparison.less,
    "le": comparison.less_equal,
    "gt": comparison.greater,
    "ge": comparison.greater_equal,
}
_UFUNCS: dict[Any, str] = {
    **{np.add: "add", np.subtract: "sub", np.multiply: "mul", np.divide: "truediv", np.floor_divide: "floordiv"},
    **{np.remainder: "mod", np.divmod: "divmod", np.power: "pow", np.matmul: "matmul"},
    **{
        np.bitwise_and: "and",
        np.bitwise_or: "or",
        np.bitwise_xor: "xor",
        np.left_shift: "lshift",
        np.right_shift: "rshift",
    },
    **{
        np.equal: "eq",
        np.not_equal: "ne",
        np.less: "lt",
        np.less_equal: "le",
        np.greater: "gt",
        np.greater_equal: "ge",
    },
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# A list gets the function's own error: to Python, NotImplemented would make `x == [1, 2]` a silent False.
_HANDLED = (*OPERAND_TYPES, list, tuple)


def _operator(name: str, function: _Binary) -> _Binary:
    reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"

    def method(x: Tensor, other: Any) -> Any:
        if type(other) is Tensor or isinstance(other, OPERAND_TYPES):
            return function(x, other)
        # Of lists and tuples, a subclass with an operator of its own gets its turn.
        inherited = any(
            getattr(type(other), reflected, None) is getattr(base, reflected, None) for base in (list, tuple)
        )
        return function(x, other) if inherited and isinstance(other, list | tuple) else NotImplemented

    return method


def _reflected(function: _Binary) -> _Binary:
    return lambda x, other: function(other, x) if isinstance(other, _HANDLED) else NotImplemented


def _array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """`array + tensor` is our op. Everything else, such as `array += tensor`, is NumPy's on a copy of the data."""
    if method == "__call__" and not options and ufunc in _UFUNCS and isinstance(inputs[0], np.ndarray | np.generic):
        return (_ARITHMETIC | _COMPARISONS)[_UFUNCS[ufunc]](*inputs)
    if Tensor in map(type, (*options.get("out", ()), *inputs[: method == "at"])):
        raise ArgumentError(f"[np.{ufunc.__name__}] NumPy cannot write into a tensor. Use the result, or x.at[i].")
    options = {name: np.asarray(y) if type(y) is Tensor else y for name, y in options.items()}
    return getattr(ufunc, method)(*[np.asarray(y) if type(y) is Tensor else y for y in inputs], **options)


def _round(x: Tensor, ndigits: int | None = None) -> Any:
    """A Python number where there is one to read. As in Python, the result is an integer unless `ndigits` is given."""
    if not x.ndim and not isinstance(innermost(x._value), Tracer):
        return round(x.item(), ndigits)
    if ndigits is None:
        return x if x.dtype.kind in "iu" else arithmetic.round(x).astype(int)
    return arithmetic.round(x, ndigits)


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    return shapes.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    return shapes.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def numpy_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's functions, such as `np.sum(x)`, call these methods with `out=None` and `dtype=None`."""

    def method(x: Tensor, *args: Any, out: None = None, **kwargs: Any) -> Tensor:
        if out is not None:
            raise ArgumentError(f"[{function.__name__}] There is no out=. Use the result.")
        given = {name: value for name, value in kwargs.items() if value is not None or name == "axis"}
        return function(x, *args, **given)

    method.__doc__ = function.__doc__
    return method


MEMBERS: dict[str, Any] = {
    **{f"__{name}__": _operator(name, function) for name, function in (_ARITHMETIC | _COMPARISONS).items()},
    **{f"__r{name}__": _reflected(function) for name, function in _ARITHMETIC.items()},
    **{
        name: numpy_method(getattr(reductions, name))
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "any", "all", "argmax", "argmin")
    },
    "__neg__": arithmetic.negative,
    "__pos__": arithmetic.positive,
    "__abs__": elementary.abs,
    "__invert__": arithmetic.bitwise_invert,
    "__getitem__": indexing.getitem,
    "__setitem__": indexing.setitem,
    "__repr__": printing.represent,
    "__str__": printing.describe,
    "__contains__": lambda x, value: bool(reductions.any(comparison.equal(x, value))),
    "__round__": _round,
    "__array_ufunc__": _array_ufunc,
    "__array_namespace__": inspection.array_namespace,
    "__dlpack__": interchange.to_dlpack,
    "__dlpack_device__": interchange.dlpack_device,
    "__copy__": interchange.duplicate,
    "__deepcopy__": interchange.duplicate,
    "__reduce__": interchange.reduce,
    "itemsize": property(lambda x: x.dtype.itemsize),
    "argsort": numpy_method(sorting.argsort),
    "cumprod": numpy_method(cumulative.cumprod),
    "cumsum": numpy_method(cumulative.cumsum),
    "conjugate": arithmetic.conj,
    "at": property(indexing.Indexer),
    "T": property(shapes.transpose),
    "mT": property(shapes.matrix_transpose),
    "real": property(arithmetic.real),
    "imag": property(arithmetic.imag),
    "astype": dtype_functions.astype,
    "clip": numpy_method(arithmetic.clip),
    "conj": arithmetic.conj,
    "copy": creation.array,
    "flatten": shapes.ravel,
    "ravel": shapes.ravel,
    "reshape": _reshape,
    "round": numpy_method(arithmetic.round),
    "squeeze": shapes.squeeze,
    "swapaxes": shapes.swapaxes,
    "take": indexing.take,
    "to_device": devices.to_device,
    "transpose": _transpose,
}
