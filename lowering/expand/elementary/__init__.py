"""Division, square root, absolute value and the elementary functions.

This module picks the width and the formula for each op. 16-bit floats work in float32, and complex numbers on
float64 parts, so each is rounded once at the end.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType
from lowering.expand.conversion import convert
from lowering.expand.elementary import (
    complex_arithmetic,
    complex_functions,
    error_function,
    exponential,
    fma,
    gamma,
    powers,
    roots,
    trigonometric,
)
from lowering.expand.elementary.complex_arithmetic import Pair
from lowering.expand.elementary.floats import call
from lowering.stablehlo.builder import EXPANSIONS, Builder, Term, expansion

_Real = Callable[..., Term]
# The formulas rely on each rounding and special value, whatever the code around them is permitted.
_WITHDRAWN = dict.fromkeys(("contract", "reassoc", "no_signed_zeros", "no_nans", "no_infs"), False)


def _as_written(b: Builder) -> contextlib.AbstractContextManager[None]:
    return b.permitting(**_WITHDRAWN) if b.allowed else contextlib.nullcontext()


def _widened(x: Term, dtype: DType) -> Term:
    """An operand of an inexact formula. A constant takes the same path as an argument."""
    if x.dtype.kind == "c":
        return x.builder.complex(*_parts(x))
    return convert(x, dtype).isolated()


def _parts(z: Term) -> Pair:
    return _widened(z.real, dtypes.float64), _widened(z.imag, dtypes.float64)


def _on_reals(b: Builder, function: _Real, *operands: Term, width: DType | None = None, **params: Any) -> Term:
    dtype = operands[0].dtype
    with _as_written(b):
        return convert(
            function(*[_widened(x, width or dtypes.accumulator_of(dtype)) for x in operands], **params), dtype
        )


def _on_pairs(b: Builder, function: Callable[..., Pair], *operands: Term) -> Term:
    part = dtypes.real_of(operands[0].dtype)
    with _as_written(b):
        real, imag = function(*[x for z in operands for x in _parts(z)])
        return b.complex(real.to(part), imag.to(part))


def _register(
    op: str, real: _Real, complex_: Callable[..., Pair] | None = None, plain: _Real | str | None = None
) -> None:
    """`plain` is the cheaper function that the `approx` permission selects, or the name of StableHLO's."""
    cheaper = functools.partial(call, plain) if isinstance(plain, str) else plain or real

    def expand(b: Builder, *operands: Term) -> Term:
        if complex_ is not None and operands[0].dtype.kind == "c":
            return _on_pairs(b, complex_, *operands)
        return _on_reals(b, cheaper if b.allowed.approx else real, *operands)

    EXPANSIONS[op] = expand


_register("exp", exponential.exp, complex_functions.exp)
_register("expm1", exponential.expm1, complex_functions.expm1, "exponential_minus_one")
_register("log", exponential.log, complex_functions.log)
_register("log1p", exponential.log1p, complex_functions.log1p)
_register("log2", exponential.log2, complex_functions.log2)
_register("log10", exponential.log10, complex_functions.log10)
_register("logaddexp", exponential.logaddexp)
_register("logistic", exponential.logistic, plain=exponential.plain_logistic)
_register("sin", trigonometric.sin, complex_functions.sin)
_register("cos", trigonometric.cos, complex_functions.cos)
_register("tan", trigonometric.tan, complex_functions.tan)
_register("asin", trigonometric.asin, complex_functions.asin)
_register("acos", trigonometric.acos, complex_functions.acos)
_register("atan", trigonometric.atan, complex_functions.atan)
_register("atan2", trigonometric.atan2)
_register("sinh", trigonometric.sinh, complex_functions.sinh)
_register("cosh", trigonometric.cosh, complex_functions.cosh)
_register("tanh", trigonometric.tanh, complex_functions.tanh, "tanh")
_register("sech_squared", trigonometric.sech_squared, complex_functions.sech_squared, trigonometric.plain_sech_squared)
_register("asinh", trigonometric.asinh, complex_functions.asinh)
_register("acosh", trigonometric.acosh, complex_functions.acosh)
_register("atanh", trigonometric.atanh, complex_functions.atanh)
_register("hypot", roots.hypot)
_register("rsqrt", roots.rsqrt, plain="rsqrt")
_register("erf", error_function.erf, plain="erf")
_register("erfc", error_function.erfc)
_register("erf_inv", error_function.erf_inv)
_register("gaussian", error_function.gaussian, plain=error_function.plain_gaussian)


@expansion("lgamma")
def _lgamma(b: Builder, x: Term) -> Term:
    return _on_reals(b, gamma.lgamma, x, width=dtypes.float64)


@expansion("polygamma")
def _polygamma(b: Builder, x: Term, order: int) -> Term:
    return _on_reals(b, gamma.polygamma, x, width=dtypes.float64, order=order)


@expansion("divide")
def _divide(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "c":
        return x / y
    # Every step is exact, so constants may be folded. That leaves little of a division by a real number.
    parts = [part.to(dtypes.float64) for z in (x, y) for part in (z.real, z.imag)]
    with _as_written(b):
        return b.complex(*(part.to(dtypes.real_of(x.dtype)) for part in complex_arithmetic.divide(*parts)))


@expansion("sqrt")
def _sqrt(b: Builder, x: Term) -> Term:
    return _on_pairs(b, complex_arithmetic.sqrt, x) if x.dtype.kind == "c" else call("sqrt", x)


@expansion("abs")
def _abs(b: Builder, x: Term) -> Term:
    if x.dtype.kind == "c":
        return _on_reals(b, roots.hypot, x.real, x.imag)
    return x if x.dtype.kind in "bu" else abs(x)


@expansion("sign")
def _sign(b: Builder, x: Term) -> Term:
    return x.minimum(1) if x.dtype.kind == "u" else b.select(x.eq(0), 0, call("sign", x))


@expansion("direction")
def _direction(b: Builder, z: Term) -> Term:
    return _on_pairs(b, complex_arithmetic.direction, z)


@expansion("fma")
def _fma(b: Builder, x: Term, y: Term, z: Term) -> Term:
    with _as_written(b):
        return fma.fma(x, y, z)


@expansion("pow")
def _pow(b: Builder, x: Term, y: Term, exponent: float | None = None) -> Term:
    """`exponent`, if given, is the value of `y`."""
    y = y if exponent is None else y.like(exponent)
    if x.dtype.kind in "iu":
        return powers.integer_power(x, y)
    if y.literal == 2 and x.dtype.kind == "f":
        return x * x
    is_complex = x.dtype.kind == "c"
    wide = dtypes.complex128 if is_complex else dtypes.accumulator_of(x.dtype)
    with _as_written(b):
        y = _widened(y, wide) if y.literal is None else y.to(wide)
        return convert((powers.complex_power if is_complex else powers.real_power)(_widened(x, wide), y), x.dtype)


@expansion("power_term")
def _power_term(b: Builder, factor: Term, x: Term, y: Term, lowered_by: int) -> Term:
    function = powers.complex_power_term if x.dtype.kind == "c" else powers.real_power_term
    return _on_reals(b, function, factor, x, y, width=dtypes.float64, lowered_by=lowered_by)
