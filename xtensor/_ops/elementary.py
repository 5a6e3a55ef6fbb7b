"""Square root, absolute value, powers, exponentials and logarithms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering.expand import elementary
from xtensor._core.op import Call, Cotangent
from xtensor._core.operands import as_tensor, to_value
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Constant
from xtensor._ops.arithmetic import complex_op, conj, imag_op, real, real_op
from xtensor._ops.cones import KeepsCones, as_cone
from xtensor._ops.primitives import Elementwise, cast, sum_of, unchanged, where_op, zeros_for
from xtensor._ops.promote import binary
from xtensor._ops.tips import length_of, pulled_through
from xtensor.errors import ArgumentError

__all__ = [
    "abs", "absolute", "exp", "expm1", "fma", "hypot", "log", "log1p", "log2", "log10", "pow", "power", "sign", "sqrt",
]  # fmt: skip

# Eager calls compile a program of their own for each of these exponents. Under `jit`, every literal is seen.
_COMMON_EXPONENTS = frozenset({-2, -1, 0.5, 2, 3, 4})


def unary(op: Elementwise, doc: str) -> Callable[[Any], Tensor]:
    """The public function of a unary op."""

    def function(x: Any, /) -> Tensor:
        return op(x)

    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return function


def as_complex(x: Tensor, y: Tensor) -> Tensor:
    """`x + iy`. There is no complex type of 16-bit parts."""
    part = x.dtype.accumulator.strong
    return complex_op(cast(x, part), cast(y, part))


class _Direction(Elementwise):
    """`z / abs(z)`. It is not holomorphic, so its tangents and cotangents follow different rules."""

    def jvp(self, tangents: Sequence[Any], out: Tensor, *primals: Tensor, **params: Any) -> Tensor:
        return _turned(imag_op(tangents[0] * conj(out)), out, *primals)


class _Length(Elementwise):
    """The root of the sum of its operands' squared magnitudes."""

    def __call__(self, *operands: Any, **params: Any) -> Any:
        result = super().__call__(*operands)
        if local.state.context is None:
            return result
        parts, element = [to_value(x, self.name) for x in operands], result._value.type.element

        def squared() -> Any:
            given = [x if x.dtype.kind == "c" else cast(x, element) for x in map(wrap, parts)]
            return sum_of([real(x * conj(x)) for x in given])

        for part in parts:
            result = length_of(wrap(part), result)
        return as_cone(result, squared)

    def pull_back(
        self, call: Call, cotangent: Cotangent, wanted: Sequence[bool], out: Tensor, *primals: Tensor
    ) -> list[Cotangent | None]:
        # The operand of `abs` is zero just where its result is, so that result need not be stored.
        length = primals[0] if len(primals) == 1 else out
        return [
            found and found._replace(value=pulled_through(x, length, cotangent.value, found.value))
            for x, found in zip(primals, super().pull_back(call, cotangent, wanted, out, *primals))
        ]


def _turned(amount: Tensor, direction: Tensor, z: Tensor) -> Tensor:
    rate = amount / abs_op(where_op(z == 0, 1, z))
    return complex_op(-imag_op(direction) * rate, real_op(direction) * rate)


def _base_derivative(t: Tensor, out: Tensor, x: Tensor, y: Tensor, **_: Any) -> Tensor:
    known = y._value.number if isinstance(y._value, Constant) else math.nan
    if known.imag or not -64 < known.real < 64 or known.real % 0.5:
        return t * power_term_op(y, x, y, lowered_by=1)
    exponent = known.real  # one less than this is exact in every dtype
    if exponent in (0, 1):
        return t if exponent else zeros_for(t)
    if exponent == 0.5:
        return t / (out + out)
    return t * (exponent * (x if exponent == 2 else pow(x, exponent - 1)))


def _exponent_derivative(t: Tensor, out: Tensor, x: Tensor) -> Tensor:
    """A power that vanishes at a zero or infinite base does so faster than the logarithm grows."""
    vanishes = (x == 0) | ((out == 0) & (abs_op(x) == math.inf))
    return t * (out * log_op(where_op(vanishes, 1, x)))


sqrt_op = Elementwise(elementary.sqrt_op, lambda t, out, x: t / (out + out), lift="f", keeps_integers=True)
exp_op = Elementwise(elementary.exp_op, lambda t, out, x: t * out, lift="f")
expm1_op = Elementwise(elementary.expm1_op, lambda t, out, x: t * exp_op(x), lift="f")
log_op = Elementwise(elementary.log_op, lambda t, out, x: t / x, lift="f")
log1p_op = Elementwise(elementary.log1p_op, lambda t, out, x: t / (x + 1), lift="f")
log2_op = Elementwise(elementary.log2_op, lambda t, out, x: t * (math.log2(math.e) / x), lift="f")
log10_op = Elementwise(elementary.log10_op, lambda t, out, x: t * (math.log10(math.e) / x), lift="f")
sign_op = Elementwise(elementary.sign_op, accepts="iuf")
direction_op = _Direction(
    elementary.direction_op, lambda t, out, z: _turned(imag_op(t * out), conj(out), z), accepts="c"
)
abs_op = _Length(elementary.abs_op, lambda t, out, x: t * conj(sign(x)), result=lambda dtype: dtype.component)
hypot_op = _Length(
    elementary.hypot_op,
    lambda t, out, x, y: t * real_op(direction_op(as_complex(x, y))),
    lambda t, out, x, y: t * imag_op(direction_op(as_complex(x, y))),
    accepts="f",
    lift="f",
)
pow_op = KeepsCones(
    elementary.pow_op,
    _base_derivative,
    lambda t, out, x, y, **_: _exponent_derivative(t, out, x),
    lift="i",
    keeps_integers=True,
)
# `factor * x ** (y - lowered_by)`, or 0 where the factor is 0. Derivatives in the base have this form.
power_term_op: Elementwise = Elementwise(
    elementary.power_term_op,
    lambda t, out, factor, x, y, lowered_by: t * power_term_op(1, x, y, lowered_by=lowered_by),
    lambda t, out, factor, x, y, lowered_by: (
        t * power_term_op(factor * (y - lowered_by), x, y, lowered_by=lowered_by + 1)
    ),
    lambda t, out, factor, x, y, lowered_by: _exponent_derivative(t, out, x),
    accepts="fc",
)
fma_op = Elementwise(
    elementary.fma_op,
    lambda t, out, x, y, z: t * y,
    lambda t, out, x, y, z: x * t,
    unchanged,
    accepts="f",
    lift="f",
    keeps_integers=True,
)

sqrt = unary(sqrt_op, "The square root, correctly rounded for real numbers. Its branch cut is the negative real axis.")
exp = unary(exp_op, "e to the power of each element.")
expm1 = unary(expm1_op, "`exp(x) - 1`, accurate near zero.")
log = unary(log_op, "The natural logarithm. Its branch cut is the negative real axis.")
log1p = unary(log1p_op, "`log(1 + x)`, accurate near zero.")
log2 = unary(log2_op, "The logarithm to base 2, exact for powers of two.")
log10 = unary(log10_op, "The logarithm to base 10, exact for powers of ten.")
abs = unary(abs_op, "The absolute value, or a complex number's length. Its derivative at zero is 0.")
hypot = binary(hypot_op, "`sqrt(x1**2 + x2**2)` without overflow or underflow. Its derivative at the origin is 0.")
_general_pow = binary(pow_op, "")


def sign(x: Any, /) -> Tensor:
    """-1, 0 or 1, and `x / abs(x)` for a complex number other than zero."""
    x = as_tensor(x, "sign")
    return direction_op(x) if x.dtype.kind == "c" else sign_op(x)


def pow(x1: Any, x2: Any, /) -> Tensor:
    """`x1 ** x2`. Integer powers wrap, and a negative one truncates toward zero, or raises if it is a literal.

    A power of Python ints raises where it would do either.
    """
    if isinstance(x2, int | np.signedinteger) and x2 < 0 and as_tensor(x1, "pow").dtype.kind in "biu":
        raise ArgumentError(
            f"[pow] An integer to the negative power {x2} is not an integer. "
            f"Write the exponent as {x2}.0, or cast the base with xt.astype."
        )
    if type(x2) in (int, float) and x2 in _COMMON_EXPONENTS:
        return pow_op(x1, x2, exponent=x2)
    return _general_pow(x1, x2)


def fma(x1: Any, x2: Any, x3: Any, /) -> Tensor:
    """`x1 * x2 + x3` for real floats, rounded once on every backend."""
    return fma_op(x1, x2, x3)


absolute, power = abs, pow  # NumPy's names
