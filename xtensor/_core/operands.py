"""Turns what users pass (Python scalars, NumPy arrays, dtype names) into values and dtypes."""

from __future__ import annotations

import abc
from typing import Any, TypeVar, cast

import numpy as np

from lowering import dtypes
from lowering.dtypes import SCALAR_TYPES, DType, TensorType, tensor_type
from xtensor import _pjrt
from xtensor._core.lengths import Length
from xtensor._core.placement import Placement, placement_on
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, check_fits, wrap
from xtensor._core.values import Buffer, Constant, NumpyScalar, Value
from xtensor._pjrt import dlpack
from xtensor.errors import ArgumentError, DTypeError, PrecisionWarning, _warn_once

_Array = TypeVar("_Array", bound=np.ndarray | np.generic)

PYTHON_KINDS: dict[type, str] = {bool: "b", int: "i", float: "f", complex: "c"}
_BOOL = SCALAR_TYPES["b"]
_INT = SCALAR_TYPES["i"]
_UINT = SCALAR_TYPES["u"]
_FLOAT = SCALAR_TYPES["f"]
_COMPLEX = SCALAR_TYPES["c"]


class ForeignArray(abc.ABC):
    """An array of another library, such as PyTorch or JAX."""

    @abc.abstractmethod
    def __dlpack__(self, **request: Any) -> Any: ...

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return hasattr(other, "__dlpack__") and not issubclass(other, Tensor | np.ndarray | np.generic)


class Compressed:
    """A matrix that is stored in fewer bits. Ops dequantize it, but a product may read it as it is stored."""

    __slots__ = ()

    @property
    def T(self) -> Compressed:
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        raise NotImplementedError

    def multiplied(self, x: Tensor, preferred: DType | None) -> Tensor:
        raise NotImplementedError


OPERAND_TYPES = (Tensor, int, float, complex, np.ndarray, np.generic, ForeignArray)


def host_array(x: Any) -> np.ndarray:
    """Returns the data of another library's array as a NumPy array."""
    if not hasattr(x, "detach"):
        return np.asarray(x) if hasattr(x, "__array__") else np.from_dlpack(x)
    # PyTorch cannot convert bfloat16 to NumPy, and refuses to export a tensor that needs a gradient or is lazily
    # conjugated or negated.
    capsule = x.detach().resolve_conj().resolve_neg().cpu().__dlpack__()
    if dlpack.type_of(capsule)[1] not in dtypes.BY_NUMPY:
        raise _unknown_dtype("asarray", str(x.dtype))
    return dlpack.host_view(capsule)


def to_value(x: Any, name: str) -> Value:
    """Returns the value of an operand of the op `name`."""
    kind = type(x)
    if kind is Tensor:
        return x._value
    if kind is float:
        return Constant(_FLOAT, x)
    if kind is int:
        if not -(2**31) <= x < 2**31 and local.state.settings.promotion.follows_tensorflow:
            check_fits(name, x, dtypes.int32)
        if -(2**63) <= x < 2**63:
            return Constant(_INT, x)
        check_fits(name, x, dtypes.uint64 if x > 0 else dtypes.int64)
        return Constant(_UINT, x)
    if kind is bool:
        return Constant(_BOOL, x)
    if kind is complex:
        return Constant(_COMPLEX, x)
    if kind is Length:
        x.lengths.require_use()
        return Constant(_INT, x)
    if isinstance(x, np.ndarray | np.generic):
        return from_numpy(x, name)
    if isinstance(x, ForeignArray):
        value = from_numpy(host_array(x), name)
        return _weakened(value) if getattr(x, "weak_type", False) else value  # a JAX array may be weak
    if isinstance(x, Compressed):
        return x.dequantize()._value
    for python_type in (int, float, complex):  # a subclass, such as an IntEnum
        if isinstance(x, python_type):
            return to_value(cast(Any, python_type)(x), name)
    require_dense(x, name)
    convertible = isinstance(x, list | tuple) or hasattr(x, "__array__")
    fix = "Convert it with xt.asarray first" if convertible else "Pass a tensor, a NumPy array or a number"
    raise ArgumentError(f"[{name}] Expected a tensor, but got a {kind.__name__}. {fix}.")


def _weakened(value: Value) -> Value:
    type_ = value.type.with_element(value.type.dtype.weak)
    if isinstance(value, Buffer):
        return Buffer(value.spec.placement.spec(type_), value.array)
    return Constant(type_, cast(Constant, value).number)


def require_dense(x: object, name: str) -> None:
    if hasattr(x, "toarray") and hasattr(x, "nnz"):
        raise ArgumentError(
            f"[{name}] A {type(x).__name__} is a sparse matrix, and tensors are dense. Pass its .toarray(), or keep it "
            "sparse as the row, col and data arrays of its .tocoo(), which xt.segment_sum can work with."
        )


def as_tensor(x: object, name: str) -> Tensor:
    return x if type(x) is Tensor else wrap(to_value(x, name))


def canonical_array(array: _Array, name: str) -> tuple[_Array, TensorType]:
    """Returns `array` in the dtype that the settings give it, and its type."""
    if isinstance(array, np.ma.MaskedArray):
        raise ArgumentError(f"[{name}] A masked array would lose its mask. Pass array.filled(value).")
    given = numpy_dtype(array.dtype, name)
    dtype = local.state.settings.promotion.canonical(given)
    if dtype is not given:
        if dtype.kind in "iu" and array.size:
            for bound in (array.min(), array.max()):
                check_fits(name, int(bound), dtype)
        array = cast(_Array, array.astype(dtype.dtype))
    return array, tensor_type(array.shape, dtype.strong)


def from_numpy(array: np.ndarray | np.generic, name: str, placement: Placement | None = None) -> Value:
    """Uploads an array. Without a `placement`, a 0-d array stays on the host as a constant."""
    array, type_ = canonical_array(array, name)
    if type_.dtype is dtypes.float0:
        return Constant(type_)
    if placement is None:
        if not array.shape:
            return NumpyScalar(type_, array.item())
        placement = placement_on(local.state.settings.device, False)
    try:
        return Buffer(placement.spec(type_), _pjrt.upload(np.asarray(array), placement.device))
    except _pjrt.XlaError as error:
        raise _pjrt.explain(error) from None


def numpy_dtype(dtype: np.dtype[Any], name: str) -> DType:
    found = dtypes.BY_NUMPY.get(dtype)
    if found is None:
        found = dtypes.BY_NUMPY.get(dtype.newbyteorder("="))
    if found is None:
        raise _unknown_dtype(name, str(dtype))
    return found


def _unknown_dtype(name: str, shown: str) -> DTypeError:
    return DTypeError(f"[{name}] {shown} is not a dtype of xtensor. The dtypes are {', '.join(dtypes.BY_NAME)}.")


def parse_dtype(dtype: object, name: str) -> DType:
    """Reads any spelling of a dtype. A Python type stands for the default of its kind."""
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, type) and dtype in PYTHON_KINDS:
        return local.state.settings.promotion.default(PYTHON_KINDS[dtype])
    if isinstance(dtype, str) and dtype in dtypes.BY_NAME:
        return dtypes.BY_NAME[dtype]
    if isinstance(dtype, np.dtype | str | type):
        try:
            understood = np.dtype(dtype)
        except (TypeError, SyntaxError):
            raise _unknown_dtype(name, repr(dtype)) from None
        return numpy_dtype(understood, name)
    raise _unknown_dtype(name, f"A {type(dtype).__name__}")


def requested_dtype(dtype: object, name: str) -> DType:
    """Resolves a `dtype=` argument."""
    asked = parse_dtype(dtype, name)
    granted = local.state.settings.promotion.canonical(asked)
    if granted is not asked:
        _warn_once(f"[{name}] {asked} was asked for, but x64 is off, so this is {granted}.", PrecisionWarning)
    return granted


def default_dtype(kind: str) -> DType:
    return local.state.settings.promotion.default(kind)


def dtype_or_default(dtype: object, name: str, kind: str = "f") -> DType:
    return default_dtype(kind) if dtype is None else requested_dtype(dtype, name)
