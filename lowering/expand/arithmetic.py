"""The exact elementwise ops: arithmetic, rounding, bit ops and the parts of complex numbers."""

from __future__ import annotations

from lowering import dtypes
from lowering.ir.ops import TracedOp, elementwise, elementwise_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloOp


def _direct(name: str, op: HloOp, on_bools: HloOp | None = None) -> TracedOp:
    """An op that is a single op of StableHLO."""

    def expand(b: Builder, x: Term, *others: Term) -> Term:
        if on_bools is not None and x.dtype.kind == "b":
            return b.map(on_bools, x, *others)
        return b.map(op, x, *others)

    return elementwise(name, expand)


add_op = _direct("add", hlo.add, on_bools=hlo.or_)
subtract_op = _direct("subtract", hlo.subtract)
maximum_op = _direct("maximum", hlo.maximum, on_bools=hlo.or_)
minimum_op = _direct("minimum", hlo.minimum, on_bools=hlo.and_)
bitwise_and_op = _direct("bitwise_and", hlo.and_)
bitwise_or_op = _direct("bitwise_or", hlo.or_)
bitwise_xor_op = _direct("bitwise_xor", hlo.xor)
bitwise_invert_op = _direct("bitwise_invert", hlo.not_)
bitwise_left_shift_op = _direct("bitwise_left_shift", hlo.shift_left)
floor_op = _direct("floor", hlo.floor)
ceil_op = _direct("ceil", hlo.ceil)


@elementwise_op
def multiply_op(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind == "c":  # in parts, or the compiler would contract and fold inside it
        real = x.real * y.real - x.imag * y.imag
        imag = x.real * y.imag + x.imag * y.real
        return b.complex(real, imag)
    return x & y if x.dtype.kind == "b" else x * y


@elementwise_op
def negative_op(b: Builder, x: Term) -> Term:
    return 0 - x if x.dtype.kind == "u" else -x


@elementwise_op
def bitwise_right_shift_op(b: Builder, x: Term, count: Term) -> Term:
    return x >> count


@elementwise_op
def where_op(b: Builder, condition: Term, x: Term, y: Term) -> Term:
    return b.select(condition, x, y)


@elementwise_op
def trunc_op(b: Builder, x: Term) -> Term:
    return b.select(x < 0, b.map(hlo.ceil, x), b.map(hlo.floor, x))


@elementwise_op
def round_op(b: Builder, x: Term) -> Term:
    return x.by_parts(lambda part: b.map(hlo.round_nearest_even, part))


@elementwise_op
def copysign_op(b: Builder, x: Term, sign: Term) -> Term:
    return x.copysign(sign)


@elementwise_op
def signbit_op(b: Builder, x: Term) -> Term:
    return x.sign_bit()


@elementwise_op
def nextafter_op(b: Builder, x: Term, toward: Term) -> Term:
    bits = x.to_bits()
    stepped = b.select((x < toward) ^ x.sign_bit(), bits + 1, bits - 1).bitcast(x.dtype)
    smallest = x.like(float(dtypes.finfo(x.dtype).smallest_subnormal)).copysign(toward)
    result = b.select(x.eq(toward), toward, b.select(x.eq(0), smallest, stepped))
    return b.select(x.is_nan() | toward.is_nan(), float("nan"), result)


@elementwise_op
def real_op(b: Builder, z: Term) -> Term:
    return z.real


@elementwise_op
def imag_op(b: Builder, z: Term) -> Term:
    return z.imag


@elementwise_op
def conj_op(b: Builder, z: Term) -> Term:
    return b.complex(z.real, -z.imag)


@elementwise_op
def complex_op(b: Builder, real: Term, imag: Term) -> Term:
    return b.complex(real, imag)


def _truncated_divmod(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
    """The remainder that has the sign of `x`, and where flooring must step away from it."""
    rest = b.map(hlo.remainder, x, y)
    if x.dtype.kind == "u":
        return rest, b.constant(False, dtypes.bool_, x.shape)
    return rest, rest.ne(0) & ((rest < 0) ^ (y < 0))


def _safe_divisor(b: Builder, y: Term) -> Term:
    """1 in place of 0 and -1. The compiler's own folding traps on a division by zero that it can foresee."""
    if y.literal is not None:
        return y.like(1) if y.literal in (0, -1) else y
    is_unsafe = y.eq(0)
    if y.dtype.kind == "i":
        is_unsafe |= y.eq(-1)
    return b.select(is_unsafe, 1, y)


@elementwise_op
def remainder_op(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "f":
        divisor = _safe_divisor(b, y)
        rest, opposed = _truncated_divmod(b, x, divisor)
        return b.select(opposed, rest + divisor, rest)
    wide = x.dtype.accumulator
    divisor = y.to(wide)
    rest, opposed = _truncated_divmod(b, x.to(wide), divisor)
    return b.select(opposed, rest + divisor, rest).copysign(divisor).to(x.dtype)


@elementwise_op
def floor_divide_op(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "f":
        divisor = _safe_divisor(b, y)
        truncated = x / divisor
        _, opposed = _truncated_divmod(b, x, divisor)
        quotient = truncated - opposed.to(x.dtype)
        is_by_zero = y.eq(0)
        if x.dtype.kind == "i":
            quotient = b.select(y.eq(-1), -x, quotient)
        return b.select(is_by_zero, 0, quotient)
    dtype = x.dtype
    wide = x.dtype.accumulator
    x = x.to(wide)
    y = y.to(wide)
    # `floor(x / y)` is one too high when the quotient rounds up to a whole number, as in 1 // 0.1.
    rest, opposed = _truncated_divmod(b, x, y)
    near = (x - rest) / y - opposed.to(wide)
    below = b.map(hlo.floor, near)
    quotient = x / y
    whole = b.select(near - below > 0.5, below + 1, below).copysign(quotient)
    special = y.eq(0) if b.allowed.no_infs else y.eq(0) | x.is_inf() | y.is_inf()
    return b.select(special, quotient, whole).to(dtype)
