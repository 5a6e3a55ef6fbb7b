"""The operators and array methods of `Tensor`. That class lies below the ops, so `xtensor` copies these into it.
Type checkers see them as inherited."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeAlias, TypeVar, cast

import numpy as np

from xtensor._core import printing
from xtensor._core.operands import OPERAND_TYPES, Compressed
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

_Result = TypeVar("_Result")
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Operand: TypeAlias = Tensor | complex | np.ndarray | np.generic
_Operator: TypeAlias = Callable[[Any, _Operand], _Result]
_Equality: TypeAlias = Callable[[Any, Any], Tensor]

_BY_UFUNC: dict[np.ufunc, Callable[..., Any]] = {}  # our function for each of NumPy's operators
# A list raises the function's own error, because NotImplemented would make `x == [1, 2]` a silent False.
_HANDLED = (*OPERAND_TYPES, list, tuple)
_OPERANDS = (*OPERAND_TYPES, Compressed)


def _operator(function: Callable[..., _Result], ufunc: np.ufunc, reflected: str) -> _Operator[_Result]:
    _BY_UFUNC[ufunc] = function

    def method(x: Tensor, other: Any) -> Any:
        if type(other) is Tensor or isinstance(other, _OPERANDS):
            return function(x, other)
        # A subclass of list or tuple that defines the reflected operator handles it itself.
        inherited = any(
            getattr(type(other), reflected, None) is getattr(base, reflected, None) for base in (list, tuple)
        )
        return function(x, other) if inherited and isinstance(other, list | tuple) else NotImplemented

    return method


def _both_ways(
    function: _Operator[_Result], ufunc: np.ufunc, reflected: str
) -> tuple[_Operator[_Result], _Operator[_Result]]:
    def on_the_right(x: Tensor, other: Any) -> Any:
        return function(other, x) if isinstance(other, _HANDLED) else NotImplemented

    return _operator(function, ufunc, reflected), on_the_right


def _attribute(function: Callable[[Any], _Result]) -> _Result:
    return cast(_Result, property(function))


def _divmod(x: Any, y: Any) -> tuple[Tensor, Tensor]:
    return x // y, x % y


def _contains(x: Any, value: _Operand) -> bool:
    return bool(reductions.any(comparison.equal(x, value)))


def _itemsize(x: Tensor) -> int:
    """The size of one element, in bytes."""
    return x.dtype.itemsize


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
    """The same elements in another shape, given as one tuple or as separate lengths."""
    return shapes.reshape(x, shape[0] if len(shape) == 1 else shape)


def _transpose(x: Tensor, *axes: Any) -> Tensor:
    """Permutes the axes, given as one tuple or as separate numbers. With none, it reverses them."""
    return shapes.transpose(x, axes[0] if len(axes) == 1 else axes or None)


def _numpy_method(function: _Function) -> _Function:
    """NumPy's functions, such as `np.sum(x)`, call these methods with `out=None` and `dtype=None`."""

    def method(x: Tensor, *args: Any, out: None = None, **kwargs: Any) -> Tensor:
        if out is not None:
            raise ArgumentError(f"[{function.__name__}] There is no out=. Use the result.")
        given = {name: value for name, value in kwargs.items() if value is not None or name == "axis"}
        return function(x, *args, **given)

    method.__doc__ = function.__doc__
    return cast(_Function, method)


class TensorMethods:
    __add__, __radd__ = _both_ways(arithmetic.add, np.add, "__radd__")
    __sub__, __rsub__ = _both_ways(arithmetic.subtract, np.subtract, "__rsub__")
    __mul__, __rmul__ = _both_ways(arithmetic.multiply, np.multiply, "__rmul__")
    __truediv__, __rtruediv__ = _both_ways(arithmetic.divide, np.divide, "__rtruediv__")
    __floordiv__, __rfloordiv__ = _both_ways(arithmetic.floor_divide, np.floor_divide, "__rfloordiv__")
    __mod__, __rmod__ = _both_ways(arithmetic.remainder, np.remainder, "__rmod__")
    __pow__, __rpow__ = _both_ways(elementary.pow, np.power, "__rpow__")
    __matmul__, __rmatmul__ = _both_ways(products.matmul, np.matmul, "__rmatmul__")
    __and__, __rand__ = _both_ways(arithmetic.bitwise_and, np.bitwise_and, "__rand__")
    __or__, __ror__ = _both_ways(arithmetic.bitwise_or, np.bitwise_or, "__ror__")
    __xor__, __rxor__ = _both_ways(arithmetic.bitwise_xor, np.bitwise_xor, "__rxor__")
    __lshift__, __rlshift__ = _both_ways(arithmetic.bitwise_left_shift, np.left_shift, "__rlshift__")
    __rshift__, __rrshift__ = _both_ways(arithmetic.bitwise_right_shift, np.right_shift, "__rrshift__")
    __divmod__, __rdivmod__ = _both_ways(_divmod, np.divmod, "__rdivmod__")
    __eq__: ClassVar[_Equality] = _operator(comparison.equal, np.equal, "__eq__")  # type: ignore[assignment]
    __ne__: ClassVar[_Equality] = _operator(comparison.not_equal, np.not_equal, "__ne__")  # type: ignore[assignment]
    __lt__ = _operator(comparison.less, np.less, "__gt__")
    __le__ = _operator(comparison.less_equal, np.less_equal, "__ge__")
    __gt__ = _operator(comparison.greater, np.greater, "__lt__")
    __ge__ = _operator(comparison.greater_equal, np.greater_equal, "__le__")
    __neg__: ClassVar[Callable[[Any], Tensor]] = arithmetic.negative
    __pos__ = arithmetic.positive
    __abs__ = elementary.abs
    __invert__ = arithmetic.bitwise_invert
    __getitem__ = indexing.getitem
    __setitem__ = indexing.setitem
    __repr__ = printing.represent
    __str__ = printing.describe
    __contains__ = _contains
    __round__ = _round
    __array_ufunc__ = _array_ufunc
    __array_namespace__ = inspection.array_namespace
    __dlpack__ = interchange.to_dlpack
    __dlpack_device__ = interchange.dlpack_device
    __copy__ = interchange.duplicate
    __deepcopy__ = interchange.duplicate
    __reduce__ = interchange.reduce
    sum = _numpy_method(reductions.sum)
    prod = _numpy_method(reductions.prod)
    mean = _numpy_method(reductions.mean)
    var = _numpy_method(reductions.var)
    std = _numpy_method(reductions.std)
    max = _numpy_method(reductions.max)
    min = _numpy_method(reductions.min)
    any = _numpy_method(reductions.any)
    all = _numpy_method(reductions.all)
    argmax = _numpy_method(reductions.argmax)
    argmin = _numpy_method(reductions.argmin)
    argsort = _numpy_method(sorting.argsort)
    cumprod = _numpy_method(cumulative.cumprod)
    cumsum = _numpy_method(cumulative.cumsum)
    conjugate = arithmetic.conj
    itemsize = _attribute(_itemsize)
    at = _attribute(indexing.Indexer)
    T = _attribute(shapes.transpose)
    mT = _attribute(shapes.matrix_transpose)
    real = _attribute(arithmetic.real)
    imag = _attribute(arithmetic.imag)
    astype = dtype_functions.astype
    clip = _numpy_method(arithmetic.clip)
    conj = arithmetic.conj
    copy = creation.array
    diagonal = _numpy_method(grids.diagonal)
    dot = _numpy_method(spellings.dot)
    flatten = shapes.flatten
    nonzero = _numpy_method(searching.nonzero)
    ravel = shapes.ravel
    repeat = _numpy_method(manipulation.repeat)
    reshape = _reshape
    round = _numpy_method(arithmetic.round)
    squeeze = shapes.squeeze
    swapaxes = shapes.swapaxes
    take = indexing.take
    to_device = devices.to_device
    trace = _numpy_method(grids.trace)
    transpose = _transpose


MEMBERS = {name: member for name, member in vars(TensorMethods).items() if callable(member) or name[0] != "_"}
