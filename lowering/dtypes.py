"""Dtypes, element types and tensor types. All are interned, so `is` compares them."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import ml_dtypes
import numpy as np

if TYPE_CHECKING:
    from xtensor import Tensor

Shape = tuple[int, ...]


class DType:
    """An element dtype. It equals its NumPy twin, and calling it casts."""

    __slots__ = ("bits", "dtype", "kind", "mlir", "name", "strong", "weak")

    _cast: ClassVar[Callable[[Any, DType], Any]]  # installed by the front end, which this package cannot see

    def __init__(self, name: str, numpy_type: Any, kind: str, mlir: str) -> None:
        self.name = name
        self.dtype: np.dtype[Any] = np.dtype(numpy_type)  # the attribute that `np.dtype(self)` reads
        self.kind = kind  # NumPy's letters, with bfloat16 as "f" and float0 as "V"
        self.bits = self.dtype.itemsize * 8
        self.mlir = mlir
        self.strong = Element(self, weak=False, scalar=False)
        self.weak = self.strong if kind in "bV" else Element(self, weak=True, scalar=False)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def type(self) -> Any:
        return self.dtype.type

    def __call__(self, value: Any) -> Tensor:
        return DType._cast(value, self)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, DType):
            return self is other
        if isinstance(other, str):
            return other == self.name
        return isinstance(other, np.dtype | type) and bool(self.dtype == other)

    def __hash__(self) -> int:
        return hash(self.dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_named, (self.name,)

    def __repr__(self) -> str:
        return self.name


class Element:
    """A dtype and how firmly it holds in promotion.

    A `scalar` element is a Python scalar, or a value computed from Python scalars alone. It is stored in
    64 bits and rounded once, by the op that consumes it.
    """

    __slots__ = ("dtype", "scalar", "weak")

    def __init__(self, dtype: DType, *, weak: bool, scalar: bool) -> None:
        self.dtype = dtype
        self.weak = weak
        self.scalar = scalar

    def __repr__(self) -> str:
        if self.scalar:
            return "py_" + {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[self.dtype.kind]
        return self.dtype.name + "*" * self.weak


bool_ = DType("bool", np.bool_, "b", "i1")
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", f"uint{n}", "u", f"ui{n}") for n in (8, 16, 32, 64))
int8, int16, int32, int64 = (DType(f"int{n}", f"int{n}", "i", f"i{n}") for n in (8, 16, 32, 64))
bfloat16 = DType("bfloat16", ml_dtypes.bfloat16, "f", "bf16")
float16, float32, float64 = (DType(f"float{n}", f"float{n}", "f", f"f{n}") for n in (16, 32, 64))
complex64 = DType("complex64", np.complex64, "c", "complex<f32>")
complex128 = DType("complex128", np.complex128, "c", "complex<f64>")
float0 = DType("float0", [("float0", "V")], "V", "")

UNSIGNED = (uint8, uint16, uint32, uint64)
SIGNED = (int8, int16, int32, int64)
FLOATS = (bfloat16, float16, float32, float64)
COMPLEXES = (complex64, complex128)
DEVICE_DTYPES = (bool_, *UNSIGNED, *SIGNED, *FLOATS, *COMPLEXES)

BY_NAME = {dtype.name: dtype for dtype in (*DEVICE_DTYPES, float0)}
BY_NUMPY = {dtype.dtype: dtype for dtype in BY_NAME.values()}

# Python ints take the unsigned type from 2**63 up.
SCALARS = {
    dtype.kind: Element(dtype, weak=dtype is not bool_, scalar=True)
    for dtype in (bool_, int64, uint64, float64, complex128)
}


def dtype_named(name: str) -> DType:
    return BY_NAME[name]


def sized(kind: str, bits: int) -> DType:
    """The dtype of a kind whose real component has `bits` bits."""
    if kind == "c":
        return complex128 if bits == 64 else complex64
    return BY_NAME[{"u": "uint", "i": "int", "f": "float"}[kind] + str(bits)]


def real_of(dtype: DType) -> DType:
    return sized("f", dtype.bits // 2) if dtype.kind == "c" else dtype


def complex_of(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else sized("c", dtype.bits)


def accumulator_of(dtype: DType) -> DType:
    """The dtype that sums of `dtype` run in."""
    return float32 if dtype.kind == "f" and dtype.bits == 16 else dtype


def narrowed(dtype: DType) -> DType:
    """`dtype` as it is with x64 off."""
    return sized(dtype.kind, 32) if real_of(dtype).bits == 64 else dtype


def finfo(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.dtype)


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "i":
        return -(1 << dtype.bits - 1), (1 << dtype.bits - 1) - 1
    return 0, 1 if dtype.kind == "b" else (1 << dtype.bits) - 1


class TensorType:
    """A shape and an element type. Make one with `tensor_type`."""

    __slots__ = ("__weakref__", "dtype", "element", "mlir", "ndim", "scalar", "shape", "size", "weak")

    def __init__(self, shape: Shape, element: Element) -> None:
        self.shape = shape
        self.element = element
        self.dtype = element.dtype
        self.weak = element.weak
        self.scalar = element.scalar
        self.ndim = len(shape)
        self.size = math.prod(shape)
        self.mlir = f"tensor<{''.join([f'{n}x' for n in shape])}{element.dtype.mlir}>"

    def with_shape(self, shape: Shape) -> TensorType:
        return tensor_type(shape, self.element)

    def with_element(self, element: Element) -> TensorType:
        return tensor_type(self.shape, element)

    def __repr__(self) -> str:
        return repr(self.element) if self.scalar else f"{self.element}[{','.join(map(str, self.shape))}]"


_types: weakref.WeakValueDictionary[tuple[Shape, Element], TensorType] = weakref.WeakValueDictionary()
_types_lock = threading.RLock()


def tensor_type(shape: Shape, element: Element) -> TensorType:
    key = (shape, element)
    found = _types.get(key)
    if found is None:
        with _types_lock:
            found = _types.setdefault(key, TensorType(shape, element))
    return found


SCALAR_TYPES = {kind: tensor_type((), element) for kind, element in SCALARS.items()}
