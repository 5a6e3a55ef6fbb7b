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
from lowering.expand.elementary.corrections import corrected
from lowering.expand.elementary.floats import call
from lowering.ir.ops import TracedOp, elementwise, elementwise_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import HloOp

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
        return convert(function(*[_widened(x, width or dtype.accumulator) for x in operands], **params), dtype)


def _on_pairs(b: Builder, function: Callable[..., Pair], *operands: Term) -> Term:
    part = operands[0].dtype.component
    with _as_written(b):
        real, imag = function(*[x for z in operands for x in _parts(z)])
        return b.complex(real.to(part), imag.to(part))


def _function(
    name: str,
    real: _Real,
    complex_: Callable[..., Pair] | None = None,
    plain: _Real | HloOp | None = None,
    to_round: _Real | None = None,
) -> TracedOp:
    """`plain` is the cheaper function that the `approx` permission selects, which may be StableHLO's own. Reproducible
    mode works in float64, with `to_round` if the result is narrower."""
    cheaper = functools.partial(call, plain) if isinstance(plain, HloOp) else plain or real

    def expand(b: Builder, *operands: Term) -> Term:
        if complex_ is not None and operands[0].dtype.kind == "c":
            return _on_pairs(b, complex_, *operands)
        if b.reproducible and operands[0].dtype is not dtypes.float64:
            return corrected(name, operands[0], _on_reals(b, to_round or real, *operands, width=dtypes.float64))
        return _on_reals(b, cheaper if b.allowed.approx else real, *operands)

    return elementwise(name, expand)


exp_op = _function("exp", exponential.exp, complex_functions.exp)
expm1_op = _function("expm1", exponential.expm1, complex_functions.expm1, hlo.exponential_minus_one)
log_op = _function("log", exponential.log, complex_functions.log)
log1p_op = _function("log1p", exponential.log1p, complex_functions.log1p)
log2_op = _function("log2", exponential.log2, complex_functions.log2)
log10_op = _function("log10", exponential.log10, complex_functions.log10)
logaddexp_op = _function("logaddexp", exponential.logaddexp)
logistic_op = _function(
    "logistic", exponential.logistic, plain=exponential.plain_logistic, to_round=exponential.logistic_to_round
)
sin_op = _function("sin", trigonometric.sin, complex_functions.sin)
cos_op = _function("cos", trigonometric.cos, complex_functions.cos)
tan_op = _function("tan", trigonometric.tan, complex_functions.tan)
asin_op = _function("asin", trigonometric.asin, complex_functions.asin)
acos_op = _function("acos", trigonometric.acos, complex_functions.acos)
atan_op = _function("atan", trigonometric.atan, complex_functions.atan)
atan2_op = _function("atan2", trigonometric.atan2)
sinh_op = _function("sinh", trigonometric.sinh, complex_functions.sinh)
cosh_op = _function("cosh", trigonometric.cosh, complex_functions.cosh)
tanh_op = _function("tanh", trigonometric.tanh, complex_functions.tanh, hlo.tanh)
sech_squared_op = _function(
    "sech_squared", trigonometric.sech_squared, complex_functions.sech_squared, trigonometric.plain_sech_squared
)
asinh_op = _function("asinh", trigonometric.asinh, complex_functions.asinh)
acosh_op = _function("acosh", trigonometric.acosh, complex_functions.acosh)
atanh_op = _function("atanh", trigonometric.atanh, complex_functions.atanh)
hypot_op = _function("hypot", roots.hypot)
rsqrt_op = _function("rsqrt", roots.rsqrt, plain=hlo.rsqrt)
erf_op = _function("erf", error_function.erf, plain=hlo.erf)
erfc_op = _function("erfc", error_function.erfc)
erf_inv_op = _function("erf_inv", error_function.erf_inv)
gaussian_op = _function("gaussian", error_function.gaussian, plain=error_function.plain_gaussian)


@elementwise_op
def lgamma_op(b: Builder, x: Term) -> Term:
    return _on_reals(b, gamma.lgamma, x, width=dtypes.float64)


@elementwise_op
def polygamma_op(b: Builder, x: Term, order: int) -> Term:
    return _on_reals(b, gamma.polygamma, x, width=dtypes.float64, order=order)


@elementwise_op
def divide_op(b: Builder, x: Term, y: Term) -> Term:
    if x.dtype.kind != "c":
        return x / y
    # Every step is exact, so constants may be folded. That leaves little of a division by a real number.
    parts = [part.to(dtypes.float64) for z in (x, y) for part in (z.real, z.imag)]
    with _as_written(b):
        return b.complex(*(part.to(x.dtype.component) for part in complex_arithmetic.divide(*parts)))


@elementwise_op
def sqrt_op(b: Builder, x: Term) -> Term:
    return _on_pairs(b, complex_arithmetic.sqrt, x) if x.dtype.kind == "c" else call(hlo.sqrt, x)


@elementwise_op
def abs_op(b: Builder, x: Term) -> Term:
    if x.dtype.kind == "c":
        return _on_reals(b, roots.hypot, x.real, x.imag)
    return x if x.dtype.kind in "bu" else abs(x)


@elementwise_op
def sign_op(b: Builder, x: Term) -> Term:
    if x.dtype.kind == "u":
        return x.minimum(1)
    return b.select(x.eq(0), 0, call(hlo.sign, x))


@elementwise_op
def direction_op(b: Builder, z: Term) -> Term:
    return _on_pairs(b, complex_arithmetic.direction, z)


@elementwise_op
def fma_op(b: Builder, x: Term, y: Term, z: Term) -> Term:
    with _as_written(b):
        return fma.fma(x, y, z)


@elementwise_op
def pow_op(b: Builder, x: Term, y: Term, exponent: float | None = None) -> Term:
    """`exponent`, if given, is the value of `y`."""
    y = y if exponent is None else y.like(exponent)
    if x.dtype.kind in "iu":
        return powers.integer_power(x, y)
    if y.literal == 2 and x.dtype.kind == "f":
        return x * x
    is_complex = x.dtype.kind == "c"
    wide = dtypes.complex128 if is_complex else x.dtype.accumulator
    with _as_written(b):
        y = _widened(y, wide) if y.literal is None else y.to(wide)
        return convert((powers.complex_power if is_complex else powers.real_power)(_widened(x, wide), y), x.dtype)


@elementwise_op
def power_term_op(b: Builder, factor: Term, x: Term, y: Term, lowered_by: int) -> Term:
    function = powers.complex_power_term if x.dtype.kind == "c" else powers.real_power_term
    return _on_reals(b, function, factor, x, y, width=dtypes.float64, lowered_by=lowered_by)
