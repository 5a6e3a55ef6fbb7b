"""Samples of the elementary functions."""

from __future__ import annotations

import xtensor as xt
from xtensor._ops import special
from xtensor._ops.elementary import power_term_op, unary
from xtensor._ops.trigonometric import sech_squared_op
from xtensor._reference.samples.sample import elementwise

_POSITIVE = (0.2, 3.0)
_INSIDE_ONE = (-0.9, 0.9)

SAMPLES = [
    *[elementwise(f, 1, "fc") for f in (xt.exp, xt.expm1, xt.sin, xt.cos, xt.sinh, xt.cosh, xt.tanh, xt.asinh)],
    *[elementwise(f, 1, "fc", domain=_POSITIVE) for f in (xt.sqrt, xt.log, xt.log1p, xt.log2, xt.log10, xt.atan)],
    *[elementwise(f, 1, "fc", domain=_INSIDE_ONE) for f in (xt.tan, xt.asin, xt.acos, xt.atanh)],
    elementwise(xt.acosh, 1, "fc", domain=(1.2, 3.0)),
    elementwise(xt.abs, 1),
    elementwise(xt.sign, 1, "iuf"),
    elementwise(xt.sign, 1, "c", name="direction"),
    *[elementwise(f, 2, "f") for f in (xt.atan2, xt.hypot, xt.logaddexp)],
    elementwise(xt.fma, 3, "f"),
    elementwise(xt.pow, 2, "iufc", domain=_POSITIVE),
    elementwise(lambda x: x**3, 1, "iufc", name="cube"),
    elementwise(xt.erf, 1, "f"),
    elementwise(xt.lgamma, 1, "f", domain=_POSITIVE),
    elementwise(unary(special.erfc_op, ""), 1, "f"),
    elementwise(unary(special.erf_inv_op, ""), 1, "f", domain=_INSIDE_ONE),
    elementwise(unary(special.logistic_op, ""), 1, "f"),
    elementwise(unary(special.rsqrt_op, ""), 1, "f", domain=_POSITIVE),
    # Only derivatives make these.
    elementwise(unary(special.gaussian_op, ""), 1, "f"),
    elementwise(unary(sech_squared_op, ""), 1, "fc"),
    elementwise(lambda x: special.polygamma_op(x, order=0), 1, "f", name="digamma", domain=_POSITIVE),
    elementwise(lambda x, y: power_term_op(y, x, y, lowered_by=1), 2, "f", name="power_term", domain=_POSITIVE),
]
