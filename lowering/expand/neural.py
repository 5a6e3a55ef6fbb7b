"""Activations, pooling and softmax."""

from __future__ import annotations

import functools
import itertools
import math

from lowering.dtypes import Shape
from lowering.expand import elementary
from lowering.expand.indexing import gather
from lowering.expand.reduction import max_op, spread
from lowering.ir import scalars
from lowering.ir.ops import elementwise_op, traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_MOST_SLICES = 9  # a small window is faster as elementwise ops than as a reduction
SATURATED = 1000.0  # past this, a sigmoid is 0 or 1 in every dtype


def _exponentials(b: Builder, x: Term, axis: int) -> tuple[Term, Term, Term]:
    """The maximum, `x` less that, and the exponential of this, which is 0 for a row of minus infinities."""
    with b.permitting(no_nans=True):  # a NaN reaches the sum in any case
        top = x.reduce(hlo.maximum, -scalars.largest(x.dtype), [axis])
    if b.backend == "cuda":  # Triton's kernels take a reduction's start for an identity, and leave it out
        top = top.maximum(-scalars.largest(x.dtype))
    shifted = x - spread(top, x.shape, (axis,))
    return top, shifted, b.map(hlo.exponential, shifted)


@elementwise_op
def relu_op(b: Builder, x: Term) -> Term:
    return b.select(x <= 0, 0, x)


@elementwise_op
def finite_part_op(b: Builder, x: Term) -> Term:
    return b.select(x.is_finite(), x, 0)


def _opening(b: Builder, x: Term, linear: float, cubic: float) -> tuple[Term, Term]:
    """The sigmoid of `gate`, as two factors. Far to the left it underflows, though its product with `x` does not."""
    slope = x * x * -cubic - linear if cubic else -linear
    negated = (x * slope).isolated()
    shift = x.dtype.bits
    far = negated > 2 * shift
    opened = 1 / (1 + b.map(hlo.exponential, b.select(far, negated - shift, negated).isolated()))
    return opened, b.select(far, x.like(math.exp(-shift)), 1)


def _bounded_below(b: Builder, x: Term) -> Term:
    return b.select(x < -SATURATED, -SATURATED, x)


@elementwise_op
def gate_op(b: Builder, x: Term, linear: float, cubic: float) -> Term:
    x = _bounded_below(b, x)  # so that minus infinity gives -0
    opened, tail = _opening(b, x, linear, cubic)
    return x * opened * tail


@elementwise_op
def gate_slope_op(b: Builder, x: Term, linear: float, cubic: float) -> Term:
    x = _bounded_below(b, b.select(x > SATURATED, SATURATED, x))
    opened, tail = _opening(b, x, linear, cubic)
    steepness = x * (x * x * (3 * cubic) + linear) if cubic else x * linear
    return opened * (1 + steepness * (1 - opened)) * tail


@traced_op()
def first_max_op(b: Builder, x: Term, axes: Shape) -> Term:
    window = [x.shape[axis] for axis in axes]
    if b.backend != "cpu" or not 0 < math.prod(window) <= _MOST_SLICES:
        return max_op.expand(b, x, axes) if b.reproducible else x.reduce(hlo.maximum, x.dtype.limits[0], axes)
    slices = []
    for position in itertools.product(*map(range, window)):
        at = dict(zip(axes, position))
        starts = tuple([at.get(axis, 0) for axis in range(x.ndim)])
        stops = tuple([at[axis] + 1 if axis in at else n for axis, n in enumerate(x.shape)])
        slices.append(x.slice(starts, stops).reshape(b.result.shape))
    return functools.reduce(Term.maximum, slices)


@traced_op()
def softmax_op(b: Builder, x: Term, axis: int, masked: bool) -> Term:
    *_, powers = _exponentials(b, x, axis)
    total = powers.sum([axis])
    if masked:
        total = b.select(total.eq(0), 1, total)
    return powers * spread(1 / total, x.shape, (axis,))


@traced_op()
def log_softmax_op(b: Builder, x: Term, axis: int) -> Term:
    _, shifted, powers = _exponentials(b, x, axis)
    return shifted - spread(_log_of_total(shifted, powers, axis), x.shape, (axis,))


def _log_of_total(shifted: Term, powers: Term, axis: int) -> Term:
    """The ones are counted apart, so that a total just over 1 keeps its digits."""
    ones = shifted.builder.select(shifted.eq(0), shifted.like(1), 0)
    return _log1p((powers - ones).sum([axis]) + (ones.sum([axis]) - 1))


def _log1p(x: Term) -> Term:
    return elementary.log1p_op.expand(x.builder, x)


@traced_op()
def cross_entropy_op(b: Builder, logits: Term, labels: Term) -> Term:
    """The label's own term is left out of the sum, so that a small loss keeps its digits."""
    axis = labels.ndim
    top, shifted, powers = _exponentials(b, logits, axis)
    chosen = spread(labels, logits.shape, (axis,)).eq(b.iota(logits.shape, labels.dtype, axis))
    if b.target.partitioned or not logits.size:
        picked = b.select(chosen, shifted, 0).sum([axis])
    else:
        picked = gather(logits, labels.reshape((*labels.shape, 1)), (axis,), axis) - top
    if b.reproducible:  # the bits of `log_softmax`, negated
        return b.select(labels < 0, math.nan, -(picked - _log_of_total(shifted, powers, axis)))
    others = b.select(chosen, 0, powers).sum([axis])
    excess = b.select(picked.eq(0), others, (others - 1) + b.map(hlo.exponential, picked))
    return b.select(labels < 0, math.nan, _log1p(excess) - picked)
