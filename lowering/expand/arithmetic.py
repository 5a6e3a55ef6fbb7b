"""The exact elementwise ops: arithmetic, rounding, bit ops and the parts of complex numbers."""

from __future__ import annotations

from lowering import dtypes
from lowering.stablehlo.builder import EXPANSIONS, Builder, Term, expansion


def _register_direct(op: str, machine_op: str, on_bools: str | None = None) -> None:
    def expand(b: Builder, *operands: Term) -> Term:
        return b.map(on_bools if on_bools and operands[0].dtype.kind == "b" else machine_op, *operands)

    EXPANSIONS[op] = expand


_register_direct("add", "add", on_bools="or")
_register_direct("subtract", "subtract")
_register_direct("maximum", "maximum", on_bools="or")
_register_direct("minimum", "minimum", on_bools="and")
_register_direct("bitwise_and", "and")
_register_direct("bitwise_or", "or")
_register_direct("bitwise_xor", "xor")
_register_direct("bitwise_invert", "not")
_register_direct("bitwise_left_shift", "shift_left")
_register_direct("floor", "floor")
_register_direct("ceil", "ceil")


@expansion("multiply")
def _multiply(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind == "c":  # in parts, or the compiler would contract and fold inside it
        return b.complex(x.real * y.real - x.imag * y.imag, x.real * y.imag + x.imag * y.real)
    return x & y if x.dtype.kind == "b" else x * y


@expansion("negative")
def _negative(b: Builder, x: Term) -> Term:
    return 0 - x if x.dtype.kind == "u" else -x


@expansion("bitwise_right_shift")
def _right_shift(b: Builder, x: Term, count: Term) -> Term:
    return x >> count


@expansion("where")
def _where(b: Builder, condition: Term, x: Term, y: Term) -> Term:
    return b.select(condition, x, y)


@expansion("trunc")
def _trunc(b: Builder, x: Term) -> Term:
    return b.select(x < 0, b.map("ceil", x), b.map("floor", x))


@expansion("round")
def _round(b: Builder, x: Term) -> Term:
    if x.dtype.kind == "c":
        return b.complex(_round(b, x.real), _round(b, x.imag))
    return b.map("round_nearest_even", x)


@expansion("copysign")
def _copysign(b: Builder, x: Term, sign: Term) -> Term:
    return x.copysign(sign)


@expansion("signbit")
def _signbit(b: Builder, x: Term) -> Term:
    return x.sign_bit()


@expansion("nextafter")
def _nextafter(b: Builder, x: Term, toward: Term) -> Term:
    bits = x.bitcast(dtypes.sized("i", x.dtype.bits))
    stepped = b.select((x < toward) ^ x.sign_bit(), bits + 1, bits - 1).bitcast(x.dtype)
    smallest = x.like(float(dtypes.finfo(x.dtype).smallest_subnormal)).copysign(toward)
    result = b.select(x.eq(toward), toward, b.select(x.eq(0), smallest, stepped))
    return b.select(x.is_nan() | toward.is_nan(), float("nan"), result)


@expansion("real")
def _real(b: Builder, z: Term) -> Term:
    return z.real


@expansion("imag")
def _imag(b: Builder, z: Term) -> Term:
    return z.imag


@expansion("conj")
def _conj(b: Builder, z: Term) -> Term:
    return b.complex(z.real, -z.imag)


@expansion("complex")
def _complex(b: Builder, real: Term, imag: Term) -> Term:
    return b.complex(real, imag)


def _truncated_divmod(b: Builder, x: Term, y: Term) -> tuple[Term, Term]:
    """The remainder that has the sign of `x`, and where flooring must step away from it."""
    rest = b.map("remainder", x, y)
    if x.dtype.kind == "u":
        return rest, b.constant(False, dtypes.bool_, x.shape)
    return rest, rest.ne(0) & ((rest < 0) ^ (y < 0))


def _safe_divisor(b: Builder, y: Term) -> Term:
    """1 in place of 0 and -1. The compiler's own folding traps on a division by zero that it can foresee."""
    if y.literal is not None:
        return y.like(1) if y.literal in (0, -1) else y
    return b.select(y.eq(0) | y.eq(-1) if y.dtype.kind == "i" else y.eq(0), 1, y)


@expansion("remainder")
def _remainder(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "f":
        divisor = _safe_divisor(b, y)
        rest, opposed = _truncated_divmod(b, x, divisor)
        return b.select(opposed, rest + divisor, rest)
    wide = dtypes.accumulator_of(x.dtype)
    divisor = y.to(wide)
    rest, opposed = _truncated_divmod(b, x.to(wide), divisor)
    return b.select(opposed, rest + divisor, rest).copysign(divisor).to(x.dtype)


@expansion("floor_divide")
def _floor_divide(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "f":
        divisor = _safe_divisor(b, y)
        quotient = x / divisor - _truncated_divmod(b, x, divisor)[1].to(x.dtype)
        return b.select(y.eq(0), 0, b.select(y.eq(-1), -x, quotient) if x.dtype.kind == "i" else quotient)
    dtype, wide = x.dtype, dtypes.accumulator_of(x.dtype)
    x, y = x.to(wide), y.to(wide)
    # `floor(x / y)` is one too high when the quotient rounds up to a whole number, as in 1 // 0.1.
    rest, opposed = _truncated_divmod(b, x, y)
    near = (x - rest) / y - opposed.to(wide)
    below = b.map("floor", near)
    quotient = x / y
    whole = b.select(near - below > 0.5, below + 1, below).copysign(quotient)
    special = y.eq(0) if b.allowed.no_infs else y.eq(0) | x.is_inf() | y.is_inf()
    return b.select(special, quotient, whole).to(dtype)
