"""Activations, pooling, softmax and normalization."""

from __future__ import annotations

import functools
import itertools
import math

from lowering import scalars
from lowering.dtypes import Shape
from lowering.expand.builder import Builder, Term, expansion
from lowering.expand.reduction import extreme

_MOST_SLICES = 9  # a small window is faster as elementwise ops than as a reduction
SATURATED = 1000.0  # past this, a sigmoid is 0 or 1 in every dtype


def _spread(reduced: Term, shape: Shape, axes: Shape) -> Term:
    return reduced.broadcast(shape, [axis for axis in range(len(shape)) if axis not in axes])


def _exponentials(b: Builder, x: Term, axis: int) -> tuple[Term, Term, Term]:
    """`x` less its maximum, the exponential of that, and its sum, which is 0 for a row of minus infinities."""
    with b.permitting(no_nans=True):  # a NaN reaches the sum in any case
        top = x.reduce("maximum", -scalars.largest(x.dtype), [axis])
    if b.backend == "cuda":  # Triton's kernels take a reduction's start for an identity, and leave it out
        top = top.maximum(-scalars.largest(x.dtype))
    shifted = x - _spread(top, x.shape, (axis,))
    powers = b.map("exponential", shifted)
    return shifted, powers, powers.reduce("add", 0, [axis])


@expansion("relu")
def _relu(b: Builder, x: Term) -> Term:
    return b.select(x <= 0, 0, x)


def _opening(b: Builder, x: Term, linear: float, cubic: float) -> Term:
    """The sigmoid of `gate`."""
    negated = x * (x * x * -cubic - linear) if cubic else x * -linear
    return 1 / (1 + b.map("exponential", negated.isolated()))


def _bounded_below(b: Builder, x: Term) -> Term:
    return b.select(x < -SATURATED, -SATURATED, x)


@expansion("gate")
def _gate(b: Builder, x: Term, linear: float, cubic: float) -> Term:
    x = _bounded_below(b, x)  # so that minus infinity gives -0
    return x * _opening(b, x, linear, cubic)


@expansion("gate_slope")
def _gate_slope(b: Builder, x: Term, linear: float, cubic: float) -> Term:
    x = _bounded_below(b, b.select(x > SATURATED, SATURATED, x))
    opened = _opening(b, x, linear, cubic)
    steepness = x * (x * x * (3 * cubic) + linear) if cubic else x * linear
    return opened * (1 + steepness * (1 - opened))


@expansion("first_max")
def _first_max(b: Builder, x: Term, axes: Shape) -> Term:
    window = [x.shape[axis] for axis in axes]
    if b.backend != "cpu" or not 0 < math.prod(window) <= _MOST_SLICES:
        return x.reduce("maximum", extreme(x.dtype, False), axes)
    slices = []
    for position in itertools.product(*map(range, window)):
        at = dict(zip(axes, position))
        starts = tuple([at.get(axis, 0) for axis in range(len(x.shape))])
        stops = tuple([at[axis] + 1 if axis in at else n for axis, n in enumerate(x.shape)])
        slices.append(x.slice(starts, stops).reshape(b.result.shape))
    return functools.reduce(Term.maximum, slices)


@expansion("softmax")
def _softmax(b: Builder, x: Term, axis: int, masked: bool) -> Term:
    _, powers, total = _exponentials(b, x, axis)
    return powers * _spread(1 / (b.select(total.eq(0), 1, total) if masked else total), x.shape, (axis,))


@expansion("log_softmax")
def _log_softmax(b: Builder, x: Term, axis: int) -> Term:
    shifted, _, total = _exponentials(b, x, axis)
    return shifted - _spread(b.map("log", total), x.shape, (axis,))


@expansion("cross_entropy")
def _cross_entropy(b: Builder, logits: Term, labels: Term) -> Term:
    axis = len(labels.shape)
    shifted, _, total = _exponentials(b, logits, axis)
    chosen = _spread(labels, logits.shape, (axis,)).eq(b.iota(logits.shape, labels.dtype, axis))
    picked = b.select(chosen, shifted, 0).reduce("add", 0, [axis])
    return b.select(labels < 0, math.nan, b.map("log", total) - picked)


@expansion("standardize")
def _standardize(b: Builder, x: Term, axes: Shape, eps: float, center: bool, stores: bool = False) -> list[Term]:
    """Unless it `stores` its statistics, XLA may compute them again for each kernel that reads the result."""

    def statistic(value: Term) -> Term:
        return b.map("optimization_barrier", value) if stores else value

    count = math.prod(x.shape[axis] for axis in axes)
    if center:
        x = x - _spread(statistic(x.reduce("add", 0, axes)) / count, x.shape, axes)
    variance = (x * x).reduce("add", 0, axes) / count
    # A variance that overflows would silently turn the whole row into zeros.
    gain = statistic(b.select(variance.eq(math.inf), math.nan, 1 / b.map("sqrt", variance + eps)))
    return [x * _spread(gain, x.shape, axes), gain.reshape(b.results[1].shape)]
