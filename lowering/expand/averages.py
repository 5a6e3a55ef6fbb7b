"""Means and mean squares, which are right wherever the answer is representable, even if the sum is not."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand.conversion import convert
from lowering.expand.reduction import repaired, totals
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_TERMS_OF_A_KERNEL = 16384  # past this, each sum on a GPU would end with a kernel of its own
_Scaled = Callable[[Term, float], Term]


def _ignores_overflow(b: Builder) -> bool:
    return b.allowed.reassoc or b.allowed.no_infs


def _overflowed(x: Term) -> Term:
    return ~x.is_finite()


def _sums_of(term: _Scaled, x: Term, scales: Sequence[float], axes: Shape) -> _Scaled:
    """Returns a function that sums `term(x, scale)`, for any of `scales`.

    A GPU computes all the sums of a large tensor in one reduction.
    """
    b = x.builder
    whole = len(axes) == x.ndim and x.size > _TERMS_OF_A_KERNEL
    if b.backend == "cuda" and whole and len(scales) > 1 and not (b.target.partitioned or b.reproducible):
        found = dict(zip(scales, totals([term(x, scale) for scale in scales])))
        return lambda _, scale: found[scale]
    return lambda x, scale: term(x, scale).sum(axes)


def _times(x: Term, scale: float) -> Term:
    return x if scale == 1 else x * scale


@traced_op()
def mean_op(b: Builder, x: Term, count: Term, axes: Shape) -> Term:
    if x.dtype.kind == "c":
        return x.by_parts(lambda part: mean_op.expand(b, part, count, axes))
    wide = x.dtype.accumulator
    count = convert(count, wide).broadcast(b.result.shape)
    unguarded = _ignores_overflow(b) or x.dtype is dtypes.float16  # a sum of float16 cannot leave the range of float32
    scales = [1] if unguarded else [1, 2.0**-48]
    total = _sums_of(lambda x, scale: _times(x.to(wide), scale), x, scales, axes)
    plain_sum = total(x, 1)
    if axes and b.backend == "cuda":
        plain_sum = plain_sum.plus_zero()
    plain = plain_sum / count
    if unguarded:
        return plain.to(x.dtype)

    def repair(plain: Term, count: Term, x: Term) -> Term:
        return b.select(_overflowed(plain), total(x, 2.0**-48) / count * 2.0**48, plain)

    return repaired(plain, _overflowed(plain), repair, count, x).to(x.dtype)


@traced_op()
def mean_square_op(b: Builder, x: Term, count: Term, axes: Shape, root: bool) -> Term:
    """Blue's method: where the squares leave the range, sum them again under one of two fixed scales."""
    dtype = b.result.dtype
    exponent = int(dtypes.finfo(dtype).maxexp)
    scale = 2.0 ** (exponent * 11 // 16)
    tiny_exponent = exponent * 5 // 16 if root else exponent * 5 // 8
    tiny = 2.0**-tiny_exponent

    def square(x: Term, factor: float) -> Term:
        parts = [x.real, x.imag] if x.dtype.kind == "c" else [x]
        parts = [_times(part, factor) for part in parts]
        squares = [part * part for part in parts]
        return sum(squares[1:], squares[0])

    total = _sums_of(square, x, [1] if _ignores_overflow(b) else [1, scale, 1 / scale], axes)

    def average(x: Term, count: Term, factor: float = 1.0) -> Term:
        result = total(x, factor) / count
        if root:
            result = b.map(hlo.sqrt, result)
        if factor == 1:
            return result
        result = result * (1 / factor)
        return result if root else result * (1 / factor)  # the factor's square is out of range

    def repair(plain: Term, count: Term, x: Term) -> Term:
        enlarged = average(x, count, scale)
        result = b.select((plain < tiny) & ~_overflowed(enlarged), enlarged, plain)
        return b.select(_overflowed(plain), average(x, count, 1 / scale), result)

    count = convert(count, dtype).broadcast(b.result.shape)
    plain = average(x, count)
    return plain if _ignores_overflow(b) else repaired(plain, _overflowed(plain) | (plain < tiny), repair, count, x)
