"""The operators and array methods of `Tensor`. The class is defined below the ops, so `xtensor` adds these to it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from xtensor._core import printing
from xtensor._core.operands import OPERAND_TYPES
from xtensor._core.tensor import Tensor
from xtensor._core.values import Tracer, innermost
from xtensor._functions import grids, manipulation, searching, spellings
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
# For each operator, by the name of its method: our function, and NumPy's.
_ARITHMETIC: dict[str, tuple[Callable[[Any, Any], Any], np.ufunc]] = {
    "add": (arithmetic.add, np.add),
    "sub": (arithmetic.subtract, np.subtract),
    "mul": (arithmetic.multiply, np.multiply),
    "truediv": (arithmetic.divide, np.divide),
    "floordiv": (arithmetic.floor_divide, np.floor_divide),
    "mod": (arithmetic.remainder, np.remainder),
    "pow": (elementary.pow, np.power),
    "matmul": (products.matmul, np.matmul),
    "and": (arithmetic.bitwise_and, np.bitwise_and),
    "or": (arithmetic.bitwise_or, np.bitwise_or),
    "xor": (arithmetic.bitwise_xor, np.bitwise_xor),
    "lshift": (arithmetic.bitwise_left_shift, np.left_shift),
    "rshift": (arithmetic.bitwise_right_shift, np.right_shift),
    "divmod": (lambda x, y: (x // y, x % y), np.divmod),
}
_OPERATORS = _ARITHMETIC | {
    "eq": (comparison.equal, np.equal),
    "ne": (comparison.not_equal, np.not_equal),
    "lt": (comparison.less, np.less),
    "le": (comparison.less_equal, np.less_equal),
    "gt": (comparison.greater, np.greater),
    "ge": (comparison.greater_equal, np.greater_equal),
}
_BY_UFUNC = {ufunc: function for function, ufunc in _OPERATORS.values()}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
# A list raises the function's own error, because NotImplemented would make `x == [1, 2]` a silent False.
_HANDLED = (*OPERAND_TYPES, list, tuple)


def _operator(name: str, function: _Binary) -> _Binary:
    reflected = f"__{_MIRRORED.get(name, 'r' + name)}__"

    def method(x: Tensor, other: Any) -> Any:
        if type(other) is Tensor or isinstance(other, OPERAND_TYPES):
            return function(x, other)
        # A subclass of list or tuple that defines the reflected operator handles it itself.
        inherited = any(
            getattr(type(other), reflected, None) is getattr(base, reflected, None) for base in (list, tuple)
        )
        return function(x, other) if inherited and isinstance(other, list | tuple) else NotImplemented

    return method


def _reflected(function: _Binary) -> _Binary:
    return lambda x, other: function(other, x) if isinstance(other, _HANDLED) else NotImplemented


def _array_ufunc(x: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """`array + tensor` is our op. Everything else, such as `array += tensor`, is NumPy's on a copy of the data."""
    if method == "__call__" and not options and ufunc in _BY_UFUNC and isinstance(inputs[0], np.ndarray | np.generic):
        return _BY_UFUNC[ufunc](*inputs)
    written = inputs[:1] if method == "at" else ()
    if Tensor in map(type, (*options.get("out", ()), *written)):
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


def _numpy_method(function: Callable[..., Any]) -> Callable[..., Any]:
    """NumPy's functions, such as `np.sum(x)`, call these methods with `out=None` and `dtype=None`."""

    def method(x: Tensor, *args: Any, out: None = None, **kwargs: Any) -> Tensor:
        if out is not None:
            raise ArgumentError(f"[{function.__name__}] There is no out=. Use the result.")
        given = {name: value for name, value in kwargs.items() if value is not None or name == "axis"}
        return function(x, *args, **given)

    method.__doc__ = function.__doc__
    return method


MEMBERS: dict[str, Any] = {
    **{f"__{name}__": _operator(name, function) for name, (function, _) in _OPERATORS.items()},
    **{f"__r{name}__": _reflected(function) for name, (function, _) in _ARITHMETIC.items()},
    **{
        name: _numpy_method(getattr(reductions, name))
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
    "argsort": _numpy_method(sorting.argsort),
    "cumprod": _numpy_method(cumulative.cumprod),
    "cumsum": _numpy_method(cumulative.cumsum),
    "conjugate": arithmetic.conj,
    "at": property(indexing.Indexer),
    "T": property(shapes.transpose),
    "mT": property(shapes.matrix_transpose),
    "real": property(arithmetic.real),
    "imag": property(arithmetic.imag),
    "astype": dtype_functions.astype,
    "clip": _numpy_method(arithmetic.clip),
    "conj": arithmetic.conj,
    "copy": creation.array,
    "diagonal": _numpy_method(grids.diagonal),
    "dot": _numpy_method(spellings.dot),
    "flatten": shapes.ravel,
    "nonzero": _numpy_method(searching.nonzero),
    "ravel": shapes.ravel,
    "repeat": _numpy_method(manipulation.repeat),
    "reshape": _reshape,
    "round": _numpy_method(arithmetic.round),
    "squeeze": shapes.squeeze,
    "swapaxes": shapes.swapaxes,
    "take": indexing.take,
    "to_device": devices.to_device,
    "trace": _numpy_method(grids.trace),
    "transpose": _transpose,
}
