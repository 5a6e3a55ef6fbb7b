"""Activations, softmax and dropout."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering import dtypes
from lowering.expand.neural import SATURATED
from lowering.ir.checks import Requirement
from xtensor._core.operands import dtype_or_default
from xtensor._core.tensor import Tensor
from xtensor._functions.integers import keeps_integers
from xtensor._ops.base import to_axis
from xtensor._ops.checks import checked
from xtensor._ops.neural import gate_op, log_softmax_op, relu_op, softmax_op
from xtensor._ops.primitives import cast, reshaped, where_op, zeros_for
from xtensor._ops.ranges import iota
from xtensor._ops.special import erfc_op, logistic_op
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError
from xtensor.nn._checks import boolean_mask, floats, integers, like, number_within, positive, wide

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def relu(x: Any) -> Tensor:
    """`max(x, 0)`, with slope 0 at 0. NaN propagates."""
    return relu_op(x)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _leaky_relu(*floats("leaky_relu", x, negative_slope))


@fused()
def _leaky_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where_op(x > 0, x, slope * x)


def sigmoid(x: Any) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return logistic_op(*floats("sigmoid", x))


def log_sigmoid(x: Any) -> Tensor:
    """The logarithm of `sigmoid`, finite where that underflows."""
    x, zero = floats("log_sigmoid", x, 0)
    return -xt.logaddexp(-x, zero)


def elu(x: Any, alpha: Any = 1.0) -> Tensor:
    """`x` where it is positive, and `alpha * expm1(x)` elsewhere."""
    return _elu(*floats("elu", x, alpha))


@fused()
def _elu(x: Tensor, alpha: Tensor) -> Tensor:
    return where_op(x > 0, x, like(alpha * xt.expm1(wide(x)), x))


def softplus(x: Any) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return xt.logaddexp(*floats("softplus", x, 0))


def silu(x: Any) -> Tensor:
    """`x * sigmoid(x)`."""
    (x,) = floats("silu", x)
    return _gated(x, linear=1.0, cubic=0.0)


@fused("linear", "cubic")
def _gated(x: Tensor, linear: float, cubic: float) -> Tensor:
    return like(gate_op(wide(x), linear=linear, cubic=cubic), x)


def gelu(x: Any, approximate: bool = True) -> Tensor:
    """`x` times the normal distribution function at `x`, or GPT-2's tanh form of that if `approximate`."""
    if isinstance(approximate, str):  # PyTorch's "none" would count as true
        raise ArgumentError(f"[gelu] approximate is True or False, not {approximate!r}.")
    (x,) = floats("gelu", x)
    if approximate:  # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel in the left tail
        return _gated(x, linear=_GELU_SLOPE, cubic=_GELU_SLOPE * 0.044715)
    return _exact_gelu(x)


@fused()
def _exact_gelu(x: Tensor) -> Tensor:
    z = where_op(x < -SATURATED, -SATURATED, wide(x))
    return like(0.5 * z * erfc_op(z * -math.sqrt(0.5)), x)


@keeps_integers("x")
def softmax(x: Any, axis: int = -1, where: Any = None) -> Tensor:
    """`exp(x)` over its sum along `axis`, computed in at least float32.

    Elements where the boolean `where` is False are left out and give 0, even if that is a whole row.
    """
    (x,) = floats("softmax", x)
    return _softmax(x, boolean_mask("softmax", where, x.shape), axis=to_axis("softmax", axis, x.ndim))


@fused("axis")
def _softmax(x: Tensor, mask: Tensor | None, axis: int) -> Tensor:
    z = wide(x) if mask is None else where_op(mask, wide(x), -math.inf)
    return like(softmax_op(z, axis=axis, masked=mask is not None), x)


@keeps_integers("x")
def log_softmax(x: Any, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, finite even where that underflows."""
    (x,) = floats("log_softmax", x)
    return _log_softmax(x, axis=to_axis("log_softmax", axis, x.ndim))


@fused("axis")
def _log_softmax(x: Tensor, axis: int) -> Tensor:
    return like(log_softmax_op(wide(x), axis=axis), x)


def one_hot(x: Any, num_classes: int, dtype: Any = None, *, mode: str | None = None) -> Tensor:
    """Adds a last axis that is 1 at each integer of `x`.

    A class that is negative or too large raises, unless `mode="drop"` gives it a row of zeros.
    """
    if mode not in (None, "drop"):
        raise ArgumentError(f'[one_hot] mode is None or "drop", not {mode!r}.')
    element = dtype_or_default(dtype, "one_hot").strong
    count = positive("one_hot", "num_classes", num_classes)
    return _one_hot(integers("one_hot", "Classes", x), count=count, element=element, drops=mode == "drop")


@fused("count", "element", "drops")
def _one_hot(x: Tensor, count: int, element: dtypes.Element, drops: bool) -> Tensor:
    if not drops:
        problem = f"The class {{}} is out of range for {count} classes"
        fix = 'Correct it, or pass mode="drop" for a row of zeros.'
        x = checked(x, Requirement("one_hot", "IndexingError", problem, fix, ((0, count - 1),)))
    return cast(reshaped(x, (*x.shape, 1)) == iota((count,), dtypes.int32), element)


def dropout(x: Any, rate: float, key: Any = None) -> Tensor:
    """Zeroes each element with probability `rate`, and scales the others by `1 / (1 - rate)`."""
    (x,) = floats("dropout", x)
    rate = dropout_rate("dropout", rate, key)
    return dropped(x, key, rate=rate) if rate else xt.positive(x)


def dropout_rate(name: str, rate: Any, key: Any) -> float:
    rate = number_within(name, "The dropout rate", rate, 1)
    if rate and key is None:
        raise ArgumentError(
            f"[{name}] Dropout needs a new key on each call. Pass key=xt.random.fold_in(key, step), or turn it off "
            "with nn.inference(model)."
        )
    return rate


@fused("rate")
def dropped(x: Tensor, key: Tensor, rate: float) -> Tensor:
    if rate == 1:
        return zeros_for(x)
    return where_op(xt.random.bernoulli(key, 1 - rate, x.shape), like(wide(x) * (1 / (1 - rate)), x), 0)
