"""Norms, with no overflow or underflow inside them or their derivatives, whose value at zero is zero."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import Shape
from xtensor._core.context import library
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Value
from xtensor._ops import reductions
from xtensor._ops.arithmetic import clip, imag, maximum, real
from xtensor._ops.base import to_axes
from xtensor._ops.cones import as_cone
from xtensor._ops.decompositions import svd_op
from xtensor._ops.dtype_functions import bitcast_op
from xtensor._ops.elementary import sqrt
from xtensor._ops.matrices import by_parts, conjugated
from xtensor._ops.primitives import cast, reshaped, transposed, where_op
from xtensor._ops.promote import promoted
from xtensor._ops.tips import length_of, pulled_through
from xtensor._transforms.autodiff import stop_gradient
from xtensor._transforms.forward import Tangents
from xtensor._transforms.rules import CustomRule, Saved, apply_rule
from xtensor.errors import ArgumentError, ShapeError
from xtensor.linalg._arguments import in_working_precision, matrices

_MATRIX_ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: float = 2) -> Tensor:
    """`sum(abs(x) ** ord) ** (1 / ord)` over these axes, all by default. `ord=0` counts nonzero elements."""
    (x,) = promoted("vector_norm", x, lift="f")
    axes = to_axes("vector_norm", axis, x.ndim)
    return _smooth_when_squared(_vector_norm, x, axes, bool(keepdims), _vector_order("vector_norm", ord))


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    """The Frobenius norm, the nuclear norm ("nuc"), or the operator norm of order 1, 2 or `inf`.

    A negative order takes the smallest column sum, singular value or row sum in place of the largest.
    """
    x = matrices("matrix_norm", x)
    order = _matrix_order("matrix_norm", ord)
    return _smooth_when_squared(_matrix_norm, x, (x.ndim - 2, x.ndim - 1), bool(keepdims), order)


def norm(x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Tensor:
    """NumPy's `norm`: a vector norm over one axis or a matrix norm over two; by default the 2-norm of everything."""
    (x,) = promoted("norm", x, lift="f")
    axes = to_axes("norm", axis, x.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        order: float | str = 2.0 if ord is None else _vector_order("norm", ord)
        return _smooth_when_squared(_vector_norm, x, axes, bool(keepdims), order)
    if len(axes) != 2:
        raise ShapeError(f"[norm] This takes one axis or two, but got {len(axes)}. Use vector_norm for more.")
    order = "fro" if ord is None else _matrix_order("norm", ord)
    return _smooth_when_squared(_matrix_norm, x, axes, bool(keepdims), order)


def _vector_order(name: str, order: Any) -> float:
    if not isinstance(order, numbers.Real) or math.isnan(order):
        raise ArgumentError(f"[{name}] The order of a vector norm must be a real number, not {order!r}.")
    return float(order)


def _matrix_order(name: str, order: Any) -> Any:
    if not isinstance(order, str | numbers.Real) or order not in _MATRIX_ORDERS:
        raise ArgumentError(f"[{name}] The order of a matrix norm must be one of {_MATRIX_ORDERS}, not {order!r}.")
    return order if isinstance(order, str) else float(order)


def _smooth_when_squared(norm: Callable[..., Tensor], x: Tensor, axes: Shape, keepdims: bool, order: Any) -> Tensor:
    """`norm` of the other arguments. The square of a Euclidean norm keeps its second derivative at zero."""
    result, x = norm(x, axes, keepdims, order), wrap(x._value)
    if order != (2 if norm is _vector_norm else "fro"):
        return result
    return as_cone(result, lambda: reductions.sum(reductions.squared_magnitude(x), axes, keepdims=keepdims))


def _shaped(result: Tensor, x: Tensor, axes: Shape, keepdims: bool) -> Tensor:
    return reshaped(result, tuple(1 if a in axes else n for a, n in enumerate(x.shape) if keepdims or a not in axes))


@in_working_precision("axes", "keepdims", "order")
def _vector_norm(x: Tensor, axes: Shape, keepdims: bool, order: float) -> Tensor:
    return _shaped(_norm(x, axes, order), x, axes, keepdims)


@in_working_precision("axes", "keepdims", "order")
def _matrix_norm(x: Tensor, axes: Shape, keepdims: bool, order: Any) -> Tensor:
    a = transposed(x, [*(axis for axis in range(x.ndim) if axis not in axes), *axes])
    if order == "fro":
        return _shaped(_norm(a, (a.ndim - 2, a.ndim - 1), 2), x, axes, keepdims)
    if order in ("nuc", 2, -2):
        sizes = svd_op(a, vectors=False, full=False)[0]
    else:
        sizes = reductions.sum(abs(a), axis=-2 if abs(order) == 1 else -1)
    result = _norm(sizes, (sizes.ndim - 1,), 1 if order == "nuc" else order * math.inf)
    return _shaped(result, x, axes, keepdims)


def _norm(x: Tensor, axes: Shape, order: float) -> Tensor:
    """The vector norm over `axes`, which are kept with length 1."""
    if order == 0:
        return cast(reductions.sum(x != 0, axes, keepdims=True), x.dtype.component.strong)
    if order == 1:
        return reductions.sum(abs(x), axes, keepdims=True)
    if not math.prod(x.shape[axis] for axis in axes):
        return _norm(x, axes, 1) + (0 if order > 0 else math.inf)
    if math.isinf(order):
        return (reductions.max if order > 0 else reductions.min)(abs(x), axes, keepdims=True)
    (length,) = apply_rule(_PowerNorm(axes, order), [x._value])
    return length_of(x, wrap(length))


def binary_scale(x: Tensor, axes: Shape) -> Tensor:
    """A power of two near the largest magnitude over `axes`, which are kept. Scaling by it rounds nothing."""
    size = maximum(abs(real(x)), abs(imag(x))) if x.dtype.kind == "c" else abs(x)
    info = dtypes.finfo(size.dtype)
    peak = clip(reductions.max(size, axes, keepdims=True), 2.0**info.minexp, 2.0**-info.minexp)
    bits = bitcast_op(peak, dtype=dtypes.sized("i", size.dtype.bits))
    return bitcast_op(bits & -(1 << int(info.nmant)), dtype=size.dtype)


def _rescaled(x: Tensor, axes: Shape, order: float) -> tuple[Tensor, Tensor, Tensor]:
    """A constant scale, `x` over it, and the norm of that, in which the term that matters most is near 1."""
    fixed = stop_gradient(x)
    if order != 2:
        peak = _norm(fixed, axes, order * math.inf)
        scale = where_op((peak > 0) & (peak < math.inf), peak, 1)
        y = by_parts(lambda part: part / scale, x)
        total = reductions.sum(_power(abs(y), order), axes, keepdims=True)
        return scale, y, _power(total, 1 / order)
    scale = binary_scale(fixed, axes)
    y = by_parts(lambda part: part * (1 / scale), x)
    total = reductions.sum(reductions.squared_magnitude(y), axes, keepdims=True)
    return scale, y, where_op(total == 0, 0, sqrt(where_op(total == 0, 1, total)))


def _power(x: Tensor, exponent: float) -> Tensor:
    """`x ** exponent`, with a slope of zero at zero."""
    return where_op(x == 0, 0 if exponent > 0 else math.inf, where_op(x == 0, 1, x) ** exponent)


class _PowerNorm(CustomRule):
    """The norm of a finite order other than 0 and 1. Its slope does not depend on the scale, so no tangent is
    multiplied by that."""

    name = "vector_norm"
    closed = 0
    is_reverse = True
    defines_both = True

    def __init__(self, axes: Shape, order: float) -> None:
        self.axes = axes
        self.order = order
        self.function = _rescaled

    @library
    def primal(self, *values: Value) -> Sequence[Value]:
        scale, _, size = _rescaled(wrap(values[0]), self.axes, self.order)
        return [(scale * size)._value]

    def _slope(self, x: Tensor) -> Tensor:
        _, y, size = _rescaled(x, self.axes, self.order)
        slope = by_parts(lambda part: where_op(size == 0, 0, part / where_op(size == 0, 1, size)), conjugated(y))
        if self.order == 2:
            return slope
        share = where_op(slope == 0, 1, abs(slope))
        return by_parts(lambda part: part / share * share ** (self.order - 1), slope)

    @library
    def jvp(self, primals: Sequence[Value], tangents: Tangents) -> tuple[Sequence[Value], Tangents]:
        assert tangents[0] is not None
        terms = real(self._slope(wrap(primals[0])) * wrap(tangents[0]))
        return apply_rule(self, primals), [reductions.sum(terms, self.axes, keepdims=True)._value]

    def forward(self, primals: Sequence[Value], active: Sequence[bool]) -> Saved:
        @library
        def backward(residuals: Sequence[Value], cotangents: Tangents) -> Tangents:
            assert cotangents[0] is not None
            x, length, cotangent = map(wrap, (*residuals, cotangents[0]))
            return [pulled_through(x, length, cotangent, self._slope(x) * cotangent)._value]

        results = apply_rule(self, primals)
        return results, [*primals, *results], backward
