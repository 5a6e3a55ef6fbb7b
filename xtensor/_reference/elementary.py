"""References of division, the powers and the elementary functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from xtensor._reference.casts import complex_from, odd_float64
from xtensor._reference.table import Table, Tolerance, ulp, widened

reference = Table()

REAL_ULPS = 4
COMPLEX_ULPS = 8


def longer(x: np.ndarray) -> np.ndarray:
    """Returns `x` in a wider dtype, as far as the platform's long double goes."""
    if x.dtype == np.float64:
        return x.astype(np.longdouble)
    return x.astype(np.clongdouble) if x.dtype == np.complex128 else widened(x)


def _finite_parts(x: np.ndarray) -> np.ndarray:
    return complex_from(*(np.where(np.isfinite(part), part, 0) for part in (x.real, x.imag)))


def within_bound(expected: np.ndarray, *_: object, floor: np.ndarray | float = 0, **__: object) -> np.ndarray:
    """Returns the usual tolerance of an elementary function, in ulp of the result, or of `floor` if that is larger.

    Half an ulp of the tolerance is the reference's own rounding.
    """
    is_complex = expected.dtype.kind == "c"
    spacing = ulp(_finite_parts(expected) if is_complex else expected)
    spacing = np.maximum(spacing, ulp(np.asarray(floor).astype(expected.real.dtype)))
    if expected.dtype not in (np.float32, np.float64, np.complex128):
        return spacing  # a narrower result is computed in a wider dtype, and rounded once
    return spacing * (COMPLEX_ULPS if is_complex else REAL_ULPS)


def _exact_if_real(expected: np.ndarray, *operands: np.ndarray) -> Tolerance:
    return within_bound(expected) if operands[0].dtype.kind == "c" else None


def _unless_special(tolerance: np.ndarray, *values: np.ndarray) -> np.ndarray:
    """No standard says which parts of a complex quotient or power are NaN, once an infinity is involved."""
    return np.where(np.all([np.isfinite(x) for x in values], axis=0), tolerance, np.inf)


def _inexact(op: str, function: Callable[..., np.ndarray], tolerance: Callable[..., Tolerance] = within_bound) -> None:
    """Registers an op whose reference is `function`, computed in a wider dtype."""
    reference(op, tolerance)(lambda *operands, **params: function(*map(longer, operands), **params))


def _expm1(z: np.ndarray) -> np.ndarray:
    if z.dtype.kind != "c":
        return np.expm1(z)
    whole = np.exp(z)
    real = np.where(abs(z.real) < 1, np.expm1(z).real, whole.real - 1)
    return complex_from(np.where(z == 0, 0, real), whole.imag)


def _log1p(z: np.ndarray) -> np.ndarray:
    if z.dtype.kind != "c":
        return np.log1p(z)
    far = np.log(complex_from(z.real + 1, z.imag))
    near = np.log1p(z.real * (z.real + 2) + z.imag * z.imag) / 2
    return complex_from(np.where(abs(z) < 0.5, near, far.real), far.imag)


def _logistic(x: np.ndarray) -> np.ndarray:
    """Neither exponential can overflow."""
    return np.exp(np.minimum(x, 0)) / (1 + np.exp(-abs(x)))


def _to_base(base: int, on_reals: np.ufunc) -> Callable[[np.ndarray], np.ndarray]:
    def log(z: np.ndarray) -> np.ndarray:
        if z.dtype.kind != "c":
            return on_reals(z)
        natural = np.log(z)
        unit = np.log(z.real.dtype.type(base))
        return complex_from(natural.real / unit, natural.imag / unit)

    return log


for _name in ("exp", "log", "sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot"):
    _inexact(_name, getattr(np, _name))
for _name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh"):
    _inexact(f"a{_name}", getattr(np, f"arc{_name}"))
_inexact("expm1", _expm1)
_inexact("log1p", _log1p)
_inexact("log2", _to_base(2, np.log2))
_inexact("log10", _to_base(10, np.log10))
_inexact("rsqrt", lambda x: 1 / np.sqrt(x))
_inexact("logistic", _logistic)


def _logaddexp_tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The result may cancel when the larger operand is negative, so that operand's size adds to the error."""
    negative_part = np.minimum(np.maximum(x, y), 0)
    return within_bound(expected, floor=np.maximum(abs(expected) - negative_part, 0))


_inexact("logaddexp", np.logaddexp, _logaddexp_tolerance)


def _derivative_tolerance(expected: np.ndarray, *operands: np.ndarray, **_: object) -> np.ndarray:
    tolerance = 4 * within_bound(expected)
    return _unless_special(tolerance, expected, *operands) if expected.dtype.kind == "c" else tolerance


def _sech_squared(x: np.ndarray) -> np.ndarray:
    sech = np.where(np.isinf(np.cosh(x)), 0, 1 / np.cosh(x))
    return sech * sech


_inexact("sech_squared", _sech_squared, _derivative_tolerance)


@reference("sqrt", _exact_if_real)
def _sqrt(x: np.ndarray) -> np.ndarray:
    return np.sqrt(longer(x) if x.dtype.kind == "c" else widened(x))


@reference("abs", _exact_if_real)
def _abs(x: np.ndarray) -> np.ndarray:
    return np.hypot(longer(x.real), longer(x.imag)) if x.dtype.kind == "c" else np.abs(x)


@reference("sign")
def _sign(x: np.ndarray) -> np.ndarray:
    return np.sign(widened(x))


@reference("direction", within_bound)
def _direction(z: np.ndarray) -> np.ndarray:
    x = longer(z.real)
    y = longer(z.imag)
    length = _abs(z)
    parts = [np.where(np.isinf(part), np.sign(part), part / length) for part in (x, y)]
    unit = complex_from(*parts)
    undefined = np.isnan(z) | (np.isinf(x) & np.isinf(y))
    return np.where(undefined, complex(np.nan, np.nan), np.where(z == 0, 0, unit))


def _quotient_tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray) -> Tolerance:
    return _unless_special(within_bound(expected), expected, x, y) if x.dtype.kind == "c" else None


@reference("divide", _quotient_tolerance)
def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    if x.dtype.kind != "c":
        return widened(x) / widened(y)  # float64 has twice the digits, so a second rounding is harmless
    x = longer(x)
    y = longer(y)
    return np.where(y.imag == 0, complex_from(x.real / y.real, x.imag / y.real), x / y)


@reference("ratio", _quotient_tolerance)
def _ratio(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.where(x == 0, x, _divide(x, y))


def _power_tolerance(expected: np.ndarray, x: np.ndarray, y: np.ndarray, **_: object) -> np.ndarray:
    if expected.dtype.kind != "c":
        return within_bound(expected)
    # The exponential magnifies the rounding of `y * log(x)`, and a repeated product rounds for each factor.
    log = np.log(np.where(x == 0, 1, widened(x)))
    exponent = abs(widened(y)) * (1 + abs(log))
    digits_to_spare = 2.0**-26 if expected.dtype == np.complex64 else 1
    tolerance = within_bound(expected) * (1 + exponent * digits_to_spare)
    return _unless_special(np.where(exponent < 2.0**48, tolerance, np.inf), expected, x, y)


@reference("pow", _power_tolerance)
def _pow(x: np.ndarray, y: np.ndarray, **_: object) -> np.ndarray:
    if x.dtype.kind in "iu":
        inverse = np.where((x == 1) | (x == -1), np.power(x, y & 1), 0)
        return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))
    x = longer(x)
    y = longer(y)
    # NumPy may take a square root, whose special values differ.
    is_special_root = (y == 0.5) & ((x == 0) | (x == -np.inf))
    return np.where(is_special_root, abs(x), np.power(x, y))


def _term_tolerance(
    expected: np.ndarray, factor: np.ndarray, x: np.ndarray, y: np.ndarray, lowered_by: int
) -> Tolerance:
    if expected.dtype.kind == "c":
        return _unless_special(4 * _power_tolerance(expected, x, y - lowered_by), factor)
    return _derivative_tolerance(expected)


@reference("power_term", _term_tolerance)
def _power_term(factor: np.ndarray, x: np.ndarray, y: np.ndarray, lowered_by: int) -> np.ndarray:
    x = longer(x)
    y = longer(y)
    exponent = y - lowered_by
    power = np.power(x, exponent)
    if x.dtype.kind != "c":
        # The exponent is rounded, so the sign comes from `y` itself, and the lost part is a power of its own.
        lost = np.where(abs(y) < 2**40, y - (exponent + lowered_by), 0)
        ordinary = np.isfinite(x) & (x != 0)
        if_negative = np.power(-np.ones_like(y), y) * (-1) ** lowered_by
        sign = np.where(np.signbit(x) & np.isfinite(y), if_negative, 1)
        size = np.power(abs(x), exponent) * np.where(ordinary, np.power(abs(x), lost), 1)
        power = size * np.where(np.isnan(sign) & ~ordinary, 1, sign)
    return np.where(factor == 0, 0, longer(factor) * power)


def _fused(x: float, y: float, z: float, narrow: bool) -> float:
    if not (x != 0 and y != 0 and math.isfinite(x) and math.isfinite(y)):
        return x * y + z
    if not math.isfinite(z):
        return z
    exact = Fraction(x) * Fraction(y) + Fraction(z)
    try:
        return odd_float64(exact) if narrow else float(exact)  # a narrower result is rounded again
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


@reference("fma")
def _fma(x: np.ndarray, y: np.ndarray, z: np.ndarray) -> np.ndarray:
    narrow = x.dtype != np.float64
    return np.vectorize(_fused, [np.float64])(widened(x), widened(y), widened(z), narrow)
