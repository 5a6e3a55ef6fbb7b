"""The promotion modes, derived from one lattice."""

from __future__ import annotations

import functools
from collections.abc import Iterable

from lowering import dtypes
from lowering.dtypes import SCALARS, DType, Element

MODES = ("standard", "strict", "safe", "tensorflow")
# The mode of derivative rules and library code: "standard", except that a scalar never narrows a weak tensor.
LIBRARY = "library"

# Each name promotes directly to those it lists. The starred ones stand for a weak type of any width.
_LATTICE = {
    "bool": ["int*"],
    "int*": ["uint8", "int8"],
    "uint8": ["uint16", "int16"],
    "uint16": ["uint32", "int32"],
    "uint32": ["uint64", "int64"],
    "uint64": ["float*"],
    "int8": ["int16"],
    "int16": ["int32"],
    "int32": ["int64"],
    "int64": ["float*"],
    "float*": ["bfloat16", "float16", "complex*", "float8_e4m3fn", "float8_e5m2"],
    "float8_e4m3fn": [],
    "float8_e5m2": [],
    "bfloat16": ["float32"],
    "float16": ["float32"],
    "float32": ["float64", "complex64"],
    "float64": ["complex128"],
    "complex*": ["complex64"],
    "complex64": ["complex128"],
    "complex128": [],
}
_WEAK_NAMES = {"u": "int*", "i": "int*", "f": "float*", "c": "complex*"}
_TENSORFLOW_WEAK = (dtypes.int32, dtypes.int64, dtypes.float32, dtypes.float64, dtypes.complex128)


class RefusedPair(Exception):
    """The mode has no result for `left` with `right`."""

    def __init__(self, left: Element, right: Element) -> None:
        self.left = left
        self.right = right


@functools.cache
def _upper_bounds(name: str) -> frozenset[str]:
    return frozenset({name}).union(*map(_upper_bounds, _LATTICE[name]))


def _lattice_name(element: Element) -> str:
    return _WEAK_NAMES[element.dtype.kind] if element.weak else element.dtype.name


def _least_upper_bound(a: Element, b: Element) -> str:
    common = _upper_bounds(_lattice_name(a)) & _upper_bounds(_lattice_name(b))
    if not common:
        raise RefusedPair(a, b)
    return next(name for name in common if _upper_bounds(name) == common)


def holds_every_value(wide: DType, narrow: DType) -> bool:
    if narrow.kind == "b":
        return True
    if wide.rank < narrow.rank:
        return False
    if narrow.kind in "fc":
        wide_info = dtypes.finfo(wide)
        narrow_info = dtypes.finfo(narrow)
        return bool(wide_info.nmant >= narrow_info.nmant and wide_info.maxexp >= narrow_info.maxexp)
    low, high = narrow.limits
    if wide.kind in "fc":
        return bool(high.bit_length() <= dtypes.finfo(wide).nmant + 1)
    wide_low, wide_high = wide.limits
    return wide_low <= low and high <= wide_high


class Promotion:
    """A mode with its widths. Get one from `promotion_for`."""

    def __init__(self, mode: str, x64: bool, default_bits: int) -> None:
        self.mode = mode
        self.x64 = x64
        self.default_bits = default_bits if x64 else 32
        self.follows_tensorflow = mode in ("safe", "tensorflow")

    def default(self, kind: str) -> DType:
        return dtypes.bool_ if kind == "b" else dtypes.sized(kind, self.default_bits)

    def canonical(self, dtype: DType) -> DType:
        return dtype if self.x64 else dtypes.narrowed(dtype)

    def settled(self, element: Element) -> Element:
        """What `element` is as a tensor: a scalar becomes weak at the default width."""
        dtype = element.dtype
        if element.scalar and dtype.kind != "b":
            kind = "i" if dtype.kind == "u" else dtype.kind
            width = self.default_bits
            if self.follows_tensorflow:
                width = 64 if kind == "c" else 32
            dtype = dtypes.sized(kind, width)
        dtype = self.canonical(dtype)
        return dtype.weak if element.weak else dtype.strong

    def join(self, elements: Iterable[Element]) -> Element:
        """The element type that operands are promoted to. Raises `RefusedPair`."""
        first, *rest = elements
        if not rest and not first.scalar:
            return self.settled(first)
        return functools.reduce(self._join_pair, rest, first)

    def _join_pair(self, a: Element, b: Element) -> Element:
        left = self.settled(a)
        right = self.settled(b)
        result = self._tensorflow(left, right) if self.follows_tensorflow else self._standard(left, right)
        if result is None:
            raise RefusedPair(left, right)
        if a.scalar and b.scalar:
            kind = result.dtype.kind
            if kind == "i" and "u" in (a.dtype.kind, b.dtype.kind):
                kind = "u"
            return SCALARS[kind]
        if self.mode == LIBRARY and result.weak and (a.scalar or b.scalar):
            tensor = b if a.scalar else a
            if tensor.weak and tensor.dtype.rank == result.dtype.rank:
                return tensor
        return self.settled(result)

    def _standard(self, a: Element, b: Element) -> Element | None:
        if self.mode == "strict" and not _strict_allows(a, b):
            return None
        if a is b and self.mode != "strict":
            return a
        name = _least_upper_bound(a, b)
        if not name.endswith("*"):
            return dtypes.BY_NAME[name].strong
        if not (a.weak or b.weak):  # uint64 with a signed integer
            return dtypes.float64.weak
        kind = name[0]  # "i" for "int*", and so on
        return self.default(kind).weak

    def _tensorflow(self, a: Element, b: Element) -> Element | None:
        a = _tensorflow_operand(a)
        b = _tensorflow_operand(b)
        name = _least_upper_bound(a, b)
        if not name.endswith("*"):
            result = dtypes.BY_NAME[name].strong
        else:
            candidates = [x.dtype for x in (a, b) if x.weak]
            if any(not x.weak and x.dtype.kind in "iu" for x in (a, b)):
                candidates.append(dtypes.float64)
            result = max(candidates, key=_TENSORFLOW_WEAK.index).weak
        return result if self.mode == "tensorflow" or _safe_allows(a, b, result.dtype) else None


def _strict_allows(a: Element, b: Element) -> bool:
    """Only a weak operand may change dtype, and not to a lower kind."""
    if a is b or (a.weak and b.weak):
        return True
    if a.weak:
        return a.dtype.rank <= b.dtype.rank
    return b.weak and b.dtype.rank <= a.dtype.rank


def _safe_allows(a: Element, b: Element, result: DType) -> bool:
    """No new dtype appears, and no strong operand loses a value."""
    if result not in (a.dtype, b.dtype):
        return False
    return all(x.weak or holds_every_value(result, x.dtype) for x in (a, b))


def _tensorflow_operand(element: Element) -> Element:
    """TensorFlow has only five weak types, so any other weak type becomes the nearest of them."""
    if not element.weak:
        return element
    same_rank = [dtype for dtype in _TENSORFLOW_WEAK if dtype.rank == element.dtype.rank]
    for dtype in same_rank:
        if holds_every_value(dtype, element.dtype):
            return dtype.weak
    return same_rank[-1].weak


@functools.cache
def promotion_for(mode: str, x64: bool, default_bits: int) -> Promotion:
    return Promotion(mode, x64, default_bits)
