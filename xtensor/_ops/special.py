"""The error function, the log-gamma function, and the functions that models and samplers are built on."""

from __future__ import annotations

import math

from lowering.expand import elementary
from lowering.ir.ops import TracedOp
from xtensor._core.tensor import Tensor
from xtensor._ops.comparison import isinf_op
from xtensor._ops.elementary import unary
from xtensor._ops.primitives import Derivative, Elementwise, where_op
from xtensor._ops.promote import binary
from xtensor._ops.trigonometric import sech_squared_op

__all__ = ["erf", "lgamma", "logaddexp", "rsqrt"]

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at zero


def _real_op(traced: TracedOp, *derivatives: Derivative) -> Elementwise:
    return Elementwise(traced, *derivatives, accepts="f", lift="f")


def _share(x: Tensor, y: Tensor) -> Tensor:
    """`exp(x) / (exp(x) + exp(y))`. Equal infinities share equally."""
    return logistic_op(where_op(isinf_op(x) & (x == y), 0, x - y))


# `exp(-x**2)`.
gaussian_op = _real_op(elementary.gaussian_op, lambda t, out, x: t * (-2 * (where_op(isinf_op(x), 0, x) * out)))
erf_op = _real_op(elementary.erf_op, lambda t, out, x: t * (_ERF_SLOPE * gaussian_op(x)))
erfc_op = _real_op(elementary.erfc_op, lambda t, out, x: t * (-_ERF_SLOPE * gaussian_op(x)))
erf_inv_op = _real_op(elementary.erf_inv_op, lambda t, out, x: t / (_ERF_SLOPE * gaussian_op(out)))
logistic_op = _real_op(elementary.logistic_op, lambda t, out, x: t * (0.25 * sech_squared_op(0.5 * x)))
rsqrt_op = _real_op(elementary.rsqrt_op, lambda t, out, x: t * (-0.5 * out / x))
lgamma_op = _real_op(elementary.lgamma_op, lambda t, out, x: t * polygamma_op(x, order=0))
polygamma_op: Elementwise = _real_op(
    elementary.polygamma_op, lambda t, out, x, order: t * polygamma_op(x, order=order + 1)
)
logaddexp_op = _real_op(
    elementary.logaddexp_op, lambda t, out, x, y: t * _share(x, y), lambda t, out, x, y: t * _share(y, x)
)

erf = unary(erf_op, "The error function of real numbers.")
lgamma = unary(lgamma_op, "The logarithm of the gamma function's absolute value, differentiable to any order.")
rsqrt = unary(rsqrt_op, "One over the square root of real numbers.")
logaddexp = binary(logaddexp_op, "`log(exp(x1) + exp(x2))` without overflow.")
