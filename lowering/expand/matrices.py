"""Parts of stacks of matrices, for the linear algebra expansions."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term


def conjugate(x: Term) -> Term:
    return x.builder.complex(x.real, -x.imag) if x.dtype.kind == "c" else x


def adjoint(x: Term) -> Term:
    return conjugate(x.transpose([*range(x.ndim - 2), x.ndim - 1, x.ndim - 2]))


def along_leading(x: Term, shape: Shape) -> Term:
    """Broadcasts `x` over the last axes of `shape`: one value for each matrix, or for each row."""
    return x.broadcast(shape, range(x.ndim))


def along_columns(x: Term, shape: Shape) -> Term:
    """Broadcasts one value for each column."""
    return x.broadcast(shape, [*range(len(shape) - 2), len(shape) - 1])


def offsets(b: Builder, shape: Shape) -> Term:
    """Column minus row, at each place."""
    return b.iota(shape, dtypes.int32, len(shape) - 1) - b.iota(shape, dtypes.int32, len(shape) - 2)


def identity(b: Builder, shape: Shape, dtype: dtypes.DType) -> Term:
    return b.select(offsets(b, shape).eq(0), b.constant(1, dtype, shape), 0)


def corner(x: Term, rows: int, columns: int) -> Term:
    return x.slice((0,) * x.ndim, (*x.shape[:-2], rows, columns))


def diagonal(x: Term) -> Term:
    *leading, rows, columns = x.shape
    stop = (min(rows, columns) - 1) * (columns + 1) + 1
    return x.reshape((*leading, rows * columns)).slice_axis(-1, 0, stop, columns + 1)


def take(x: Term, indices: Term, axis: int) -> Term:
    """Reorders `axis` of `x`. `indices` has the leading axes of `x` and one more, and is clamped."""
    rank = indices.ndim
    kept = tuple(other for other in range(rank - 1, x.ndim) if other != axis)
    return x.builder.emit(
        hlo.gather, [x, indices], x.shape, x.dtype, axes=(axis,), batch=rank - 1, kept=kept, index_axis=rank
    )


def take_columns(x: Term, indices: Term) -> Term:
    return take(x, indices, x.ndim - 1)


def is_finite(x: Term) -> Term:
    """Read from the bits, so that no fast-math permission lets a NaN through to a kernel."""
    if x.dtype.kind == "c":
        return is_finite(x.real) & is_finite(x.imag)
    return _exponent_bits(x).ne(_exponent_mask(x.dtype))


def _exponent_mask(dtype: dtypes.DType) -> int:
    info = dtypes.finfo(dtype)
    return int((1 << info.nexp) - 1) << int(info.nmant)


def _exponent_bits(x: Term) -> Term:
    return x.to_bits() & _exponent_mask(x.dtype)


def screened(a: Term) -> tuple[Term, Term]:
    """`a` with the identity for each matrix that is not finite, and whether each is.

    Given NaN or infinity, LAPACK may print, loop for ever or return finite nonsense.
    """
    b = a.builder
    rank = a.ndim
    finite = is_finite(a).all([rank - 2, rank - 1])
    return b.select(along_leading(finite, a.shape), a, identity(b, a.shape, a.dtype)), finite


def or_nan(ok: Term, x: Term) -> Term:
    """`x`, with NaN for each matrix that is not `ok`."""
    return x.builder.select(along_leading(ok, x.shape), x, not_a_number(x))


def not_a_number(x: Term) -> Term:
    return x.like(complex(math.nan, math.nan) if x.dtype.kind == "c" else math.nan)


def _powers_of_two(a: Term, axes: list[int], ceiling: float) -> tuple[Term, Term]:
    """What brings the largest magnitude over `axes` between `1 / _comfortable` and `ceiling`, and its inverse."""
    real = a.dtype.component
    bits = _exponent_bits(a.real).maximum(_exponent_bits(a.imag)) if a.dtype.kind == "c" else _exponent_bits(a)
    power = bits.reduce(hlo.maximum, 0, axes).bitcast(real).maximum(float(dtypes.finfo(real).smallest_normal))
    wanted = power.clamp(1 / _comfortable(a), ceiling)
    return wanted / power, power / wanted


def _comfortable(a: Term) -> float:
    """Within this factor of 1, LAPACK does no scaling of its own, which some builds of geev fail to undo."""
    return 2.0 ** (int(dtypes.finfo(a.dtype).maxexp) // 8)


def moderated(a: Term) -> tuple[Term, Term]:
    """Scales each matrix whose squares could overflow or underflow by a power of two, and gives what undoes it."""
    factor, inverse = _powers_of_two(a, [a.ndim - 2, a.ndim - 1], _comfortable(a))
    return scaled(a, factor), inverse


def moderated_columns(a: Term) -> tuple[Term, Term, Term]:
    """Scales each column that is near either end of the range by a power of two. Also gives those, and their inverses.

    That changes no digit of an LU or QR factor, but kernels take reciprocals of pivots, which must not overflow.
    """
    ceiling = 2.0 ** (int(dtypes.finfo(a.dtype).maxexp) - 1) / _comfortable(a)
    factor, inverse = _powers_of_two(a, [a.ndim - 2], ceiling)
    return scaled_columns(a, factor), factor, inverse


def scaled_columns(x: Term, factor: Term) -> Term:
    return x.by_parts(lambda part: part * along_columns(factor, x.shape))


def scaled(x: Term, factor: Term) -> Term:
    """`x` times a real factor for each matrix, or for each row."""
    return x.by_parts(lambda part: part * along_leading(factor, x.shape))


def phase(x: Term) -> Term:
    """`x / abs(x)`, and 1 at zero."""
    b = x.builder
    if x.dtype.kind != "c":
        return b.select(x < 0, x.like(-1), 1)
    larger = abs(x.real).maximum(abs(x.imag))
    x = b.select(larger.eq(0), 1, x.by_parts(lambda part: part / larger))
    return x.by_parts(lambda part: part / abs(x))
