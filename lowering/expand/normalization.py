"""Normalization that is right on constant rows, far from zero, and where the squares leave the dtype's range."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.expand.conversion import convert
from lowering.expand.reduction import branches_cheaply, spread, unless_none
from lowering.ir import type_rules
from lowering.ir.ops import traced_op
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_FAR_FROM_ZERO = 64  # the squared mean over the variance, from where the mean's rounding shows in the result


class _Rows:
    """A row's statistics: a scale, the scaled row's mean, the error of that, a factor for the rest, and the gain."""

    def __init__(self, x: Term, axes: Shape, eps: float, center: bool, counted: Term | None) -> None:
        self.b = x.builder
        self.axes = axes
        self.eps = eps
        self.center = center
        self.counted = counted
        self.exponent = int(dtypes.finfo(x.dtype).maxexp)
        self.shrinking = 2.0 ** -(self.exponent * 5 // 8)
        self.underflow_shows = eps < 2.0 ** (-self.exponent // 2)
        self.count: Term | int = x.size_along(axes)
        if counted is not None:
            rows = tuple([n for axis, n in enumerate(x.shape) if axis not in axes])
            total = counted.to(dtypes.counting_to(counted.size)).sum(range(x.ndim))
            self.count = convert(total, x.dtype).broadcast(rows)

    def _mean(self, x: Term) -> Term:
        if self.counted is not None:
            x = self.b.select(self.counted.broadcast(x.shape), x, 0)
        return x.sum(self.axes) / self.count

    def _less(self, x: Term, mean: Term) -> Term:
        return x - spread(mean, x.shape, self.axes) if self.center else x

    def _factor(self, variance: Term) -> Term:
        # An infinite element would silently turn the rest of its row into zeros.
        return self.b.select(variance.eq(math.inf), math.nan, 1 / self.b.map(hlo.sqrt, variance))

    def plain(self, x: Term) -> tuple[list[Term], Term]:
        """The statistics by the usual formulas, and the rows for which those are not good enough."""
        mean = self._mean(x)
        deviations = self._less(x, mean)
        variance = self._mean(deviations * deviations)
        doubtful = ~(variance < math.inf)
        if self.center:
            doubtful |= mean * mean > (variance + self.eps) * _FAR_FROM_ZERO
        if self.underflow_shows:
            doubtful |= variance < 2.0 ** (-self.exponent // 2)
        factor = self._factor(variance + self.eps)
        return [mean.like(1), mean if self.center else mean.like(0), mean.like(0), factor, factor], doubtful

    def _scale(self, size: Term) -> Term:
        scale = self.b.select(size > 2.0 ** (self.exponent * 3 // 8), size.like(self.shrinking), 1)
        if not self.underflow_shows:
            return scale
        return self.b.select(size < 2.0 ** -(self.exponent * 9 // 32), 2.0 ** (self.exponent * 11 // 16), scale)

    def careful(self, x: Term, stores: bool = False) -> list[Term]:
        """The first sums do not wait for the scale, so they can share its pass. But a GPU makes one kernel of a whole
        chain of reductions, unless it `stores` them."""
        b, kept = self.b, _behind_a_barrier if stores else lambda *terms: terms
        with b.permitting(no_nans=True):  # a NaN reaches the sums in any case
            size = abs(x).reduce(hlo.maximum, -math.inf, self.axes)
        early = self.center and (stores or b.backend == "cpu") and not b.reproducible
        sums = [terms.sum(self.axes) for terms in (x * self.shrinking, x)] if early else []
        size, *sums = kept(size, *sums)
        scale = self._scale(size)
        x, mean = x * spread(scale, x.shape, self.axes), scale.like(0)
        if self.center:
            mean = b.select(scale < 1, sums[0], sums[1] * scale) / self.count if early else self._mean(x)
        x = self._less(x, mean)
        error = self._mean(x) if self.center else mean
        variance = (self._mean(x * x) - error * error).maximum(0)
        scaled_eps = scale * self.eps * scale  # this can underflow, which shows only where the variance is 0
        factor = self._factor(b.select(variance.eq(0), self.eps, variance + scaled_eps))
        return [scale, mean, *kept(error, factor, b.select(variance.eq(0), factor, factor * scale))]

    def careful_where_needed(self, x: Term) -> Term:
        """The statistics, stacked."""

        def stacked(terms: list[Term]) -> Term:
            return self.b.concat([term.reshape((1, *term.shape)) for term in terms], 0)

        def repair(plain: Term, doubtful: Term, x: Term) -> list[Term]:
            return [self.b.select(doubtful.broadcast(plain.shape), stacked(self.careful(x)), plain)]

        plain, doubtful = self.plain(x)
        return unless_none(doubtful, [stacked(plain)], repair, doubtful, x)[0]

    def normalized(self, x: Term, scale: Term, mean: Term, error: Term, factor: Term) -> Term:
        deviations = self._less(self._less(x * spread(scale, x.shape, self.axes), mean), error)
        return deviations * spread(factor, x.shape, self.axes)


def _behind_a_barrier(*terms: Term) -> list[Term]:
    return terms[0].builder.emit_many(hlo.optimization_barrier, terms, [term.var.type for term in terms])


@traced_op(type_rules.keeps_shape)
def standardize_op(
    b: Builder, x: Term, counted: Term | None = None, *, axes: Shape, eps: float, center: bool, stores: bool = False
) -> list[Term]:
    """Unless it `stores` its statistics, XLA may compute them again for each kernel that reads the result.

    `counted` marks the elements of a padded row, and has length 1 on the other axes. `x` is zero in the padding.
    """
    rows = _Rows(x, axes, eps, center, counted)
    # In reproducible mode, a branch would make the bits depend on the batch.
    if branches_cheaply(b, x.size) and not b.reproducible and counted is None:
        stack = b.shared(("standardize", axes, eps, center), rows.careful_where_needed, x)
        *statistics, gain = [stack.slice_axis(0, n, n + 1).reshape(stack.shape[1:]) for n in range(stack.shape[0])]
    else:
        *statistics, gain = rows.careful(x, stores)
    return [rows.normalized(x, *statistics), gain.reshape(b.results[1].shape)]
