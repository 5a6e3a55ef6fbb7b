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


def _limits(kind: str, bits: int) -> tuple[Any, Any]:
    if kind == "i":
        return -(1 << bits - 1), (1 << bits - 1) - 1
    if kind == "u":
        return 0, (1 << bits) - 1
    return (0, 1) if kind == "b" else (-math.inf, math.inf)


class DType:
    """An element dtype. It equals its NumPy twin, and calling it casts."""

    __slots__ = (
        "accumulator", "bits", "component", "dtype", "has_infinity", "kind", "limits", "mlir", "name", "narrow",
        "rank", "storage_only", "stored_name", "strong", "weak",
    )  # fmt: skip

    _cast: ClassVar[Callable[[Any, DType], Any]]  # set by `xtensor`, which this package cannot see

    def __init__(
        self,
        name: str,
        kind: str,
        bits: int,
        mlir: str,
        stored_name: str,
        accumulator: DType | None = None,
        component: DType | None = None,
        has_infinity: bool = True,
    ) -> None:
        self.name = name
        # The attribute that `np.dtype(self)` reads.
        self.dtype: np.dtype[Any] = np.dtype([(name, "V")] if kind == "V" else getattr(ml_dtypes, name, name))
        self.kind = kind  # NumPy's letters, with bfloat16 as "f" and float0 as "V"
        self.rank = {"V": -1, "b": 0, "u": 1, "i": 1, "f": 2, "c": 3}[kind]  # of the kind, in promotion
        self.bits = bits
        self.mlir = mlir
        self.stored_name = stored_name  # in safetensors
        self.accumulator: DType = accumulator or self  # what its sums run in
        self.narrow = accumulator is not None  # a float whose functions are computed in its accumulator
        self.component: DType = component or self  # of a complex number
        self.limits: tuple[Any, Any] = _limits(kind, bits)  # its least and greatest value, infinities included
        self.has_infinity = has_infinity and kind in "fc"  # without one, a float overflows to NaN
        self.storage_only = kind == "f" and bits == 8  # it is cast, moved and fed to products, and nothing else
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


bool_ = DType("bool", "b", 8, "i1", "BOOL")
uint8, uint16, uint32, uint64 = (DType(f"uint{n}", "u", n, f"ui{n}", f"U{n}") for n in (8, 16, 32, 64))
int8, int16, int32, int64 = (DType(f"int{n}", "i", n, f"i{n}", f"I{n}") for n in (8, 16, 32, 64))
float32, float64 = (DType(f"float{n}", "f", n, f"f{n}", f"F{n}") for n in (32, 64))
bfloat16 = DType("bfloat16", "f", 16, "bf16", "BF16", accumulator=float32)
float16 = DType("float16", "f", 16, "f16", "F16", accumulator=float32)
float8_e4m3fn = DType("float8_e4m3fn", "f", 8, "f8E4M3FN", "F8_E4M3", accumulator=float32, has_infinity=False)
float8_e5m2 = DType("float8_e5m2", "f", 8, "f8E5M2", "F8_E5M2", accumulator=float32)
complex64 = DType("complex64", "c", 64, "complex<f32>", "C64", component=float32)
complex128 = DType("complex128", "c", 128, "complex<f64>", "C128", component=float64)
float0 = DType("float0", "V", 0, "", "")

UNSIGNED = (uint8, uint16, uint32, uint64)
SIGNED = (int8, int16, int32, int64)
FLOATS = (bfloat16, float16, float32, float64)
FLOAT8S = (float8_e4m3fn, float8_e5m2)
COMPLEXES = (complex64, complex128)
DEVICE_DTYPES = (bool_, *UNSIGNED, *SIGNED, *FLOATS, *COMPLEXES)

BY_NAME = {dtype.name: dtype for dtype in (*DEVICE_DTYPES, *FLOAT8S, float0)}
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


def complex_of(dtype: DType) -> DType:
    return dtype if dtype.kind == "c" else sized("c", dtype.bits)


def counting_to(count: int) -> DType:
    """The narrower of int32 and int64 that holds `count`."""
    return int32 if count < 2**31 else int64


def narrowed(dtype: DType) -> DType:
    """`dtype` as it is with x64 off."""
    return sized(dtype.kind, 32) if dtype.component.bits == 64 else dtype


def finfo(dtype: DType) -> Any:
    return ml_dtypes.finfo(dtype.dtype)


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
