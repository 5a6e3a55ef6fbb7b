"""Convolution and its two transposes, over a batch or spatial axes that vary.

The padding of an axis becomes zeros, which is what the convolution's own padding holds.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from lowering import dtypes
from lowering.expand import convolution
from lowering.expand.geometry import Geometry
from xtensor._base.polynomials import Polynomial
from xtensor._core.lengths import varies
from xtensor._core.tensor import Tensor
from xtensor._ops import reductions
from xtensor._ops.comparison import isfinite
from xtensor._ops.masks import coordinates
from xtensor._ops.primitives import reshaped
from xtensor._ops.ranges import iota
from xtensor._ops.windows import dynamic_slice_op, slice_op, span_of
from xtensor._transforms.branches import cond
from xtensor._transforms.scan import scan
from xtensor._transforms.varying.layouts import capacity_of
from xtensor._transforms.varying.padding import Padded, Padding, extended, selected
from xtensor._transforms.varying.rules.table import PaddedCall, rule


class _Plan(NamedTuple):
    """A convolution of fixed sizes. Where the number of zeros before an axis varies, its input holds those zeros."""

    geometry: Geometry
    leads: dict[int, Polynomial]  # that number, for each such axis of the input


def _plan(padding: Padding, geometry: Geometry, kernel: tuple[int, ...]) -> _Plan:
    # The number of groups may vary, as it does under `vmap`. Those in the padding meet no true one.
    one_group = (*kernel[:-1], kernel[-1] // geometry.groups, *geometry.stride, *geometry.dilation)
    if any(map(varies, one_group)):
        padding.refuse("conv has no rule for a window or channels that vary")
    groups = padding.capacity(padding.polynomial(geometry.groups))
    lengths = list(geometry.lengths)
    pairs = list(geometry.padding)
    leads = {}
    for n, count in enumerate(geometry.output_lengths):
        before, after = pairs[n]
        if not any(map(varies, (lengths[n], before, after))):
            continue
        outputs = padding.capacity(padding.polynomial(count))
        needed = span_of(outputs, geometry.stride[n]) + geometry.reach[n] - 1
        if varies(before):
            leads[n + 1] = padding.polynomial(before)
            lengths[n] = needed
            pairs[n] = 0, 0
        else:
            lengths[n] = padding.capacity(padding.polynomial(lengths[n]))
            pairs[n] = before, max(needed - before - lengths[n], 0)
    return _Plan(geometry._replace(lengths=tuple(lengths), padding=tuple(pairs), groups=groups), leads)


def _spatial(x: Padded) -> range:
    return range(1, len(x.layouts) - 1)


def _as_input(padding: Padding, x: Padded, plan: _Plan) -> Tensor:
    data = padding.filled(padding.compact(x, range(1, len(x.layouts))), 0, _spatial(x))
    for axis, lead in plan.leads.items():
        data = padding.shifted(data, axis, -lead, plan.geometry.lengths[axis - 1])
    return data


def _as_output(padding: Padding, y: Padded, geometry: Geometry) -> Padded:
    for axis, layout in enumerate(padding.layouts(geometry.output_lengths), 1):
        y = padding.arranged(y, axis, layout)
    return padding.compact(y, [len(y.layouts) - 1])


@rule(convolution.conv_op)
def _convolve(node: PaddedCall, x: Padded, w: Padded, geometry: Geometry) -> Padded:
    padding = node.padding
    plan = _plan(padding, geometry, node.call.operands[1].shape)
    y = node.apply(_as_input(padding, x, plan), padding.compact(w).data, geometry=plan.geometry)
    return Padded(y, (x.layouts[0], *padding.layouts(node.shape[1:])))


@rule(convolution.conv_input_gradient_op)
def _input_gradient(node: PaddedCall, w: Padded, y: Padded, geometry: Geometry) -> Padded:
    padding = node.padding
    plan = _plan(padding, geometry, node.call.operands[0].shape)
    y = _as_output(padding, y, geometry)
    x = node.apply(padding.compact(w).data, padding.filled(y, 0, _spatial(y)), geometry=plan.geometry)
    layouts = (y.layouts[0], *padding.layouts(node.shape[1:]))
    for axis, lead in plan.leads.items():
        x = padding.shifted(x, axis, lead, capacity_of(layouts[axis]))
    return Padded(x, layouts)


@rule(convolution.conv_kernel_gradient_op)
def _kernel_gradient(node: PaddedCall, x: Padded, y: Padded, geometry: Geometry) -> Padded:
    padding = node.padding
    plan = _plan(padding, geometry, node.shape)
    x, y = padding.paired([x, _as_output(padding, y, geometry)], [0, 0])
    inputs = _as_input(padding, x.with_data(padding.filled(x, 0, [0])), plan)
    outputs = padding.filled(y, 0)
    gradient = node.apply(inputs, outputs, geometry=plan.geometry)
    mask = padding.mask(y, _spatial(y))
    if mask is None:
        return Padded(gradient, padding.layouts(node.shape))
    # The zeros in the output's padding meet the last true inputs, and would turn an infinity there into NaN.
    axes = [axis for axis in y.padded_axes if axis in _spatial(y)]
    are_finite = [_is_tail_finite(padding, inputs, axis, y.shape[axis], plan.geometry) for axis in axes]
    sound = cond(
        functools.reduce(operator.and_, are_finite),
        lambda: gradient,
        lambda: _tap_by_tap(node, inputs, outputs, mask, plan.geometry),
    )
    return Padded(sound, padding.layouts(node.shape))


def _is_tail_finite(padding: Padding, x: Tensor, axis: int, count: Polynomial, geometry: Geometry) -> Tensor:
    """Looks at the window that follows the `count` true ones. Later windows hold no other true input."""
    before, _ = geometry.padding[axis - 1]
    start = padding.scalar(count * geometry.stride[axis - 1] - before)
    size = min(geometry.reach[axis - 1], x.shape[axis])
    return reductions.all(isfinite(dynamic_slice_op(x, start, axes=(axis,), sizes=(size,))))


def _tap_by_tap(node: PaddedCall, x: Tensor, y: Tensor, mask: Tensor, geometry: Geometry) -> Tensor:
    """The kernel's gradient, one position of its window at a time. Inputs that meet no true output are left out."""
    axes = tuple(range(1, x.ndim - 1))
    counts = geometry.output_lengths
    for axis, (before, after) in zip(axes, geometry.padding):
        x = extended(x, axis, before, after)
    ones = (1,) * len(axes)
    pointwise = Geometry(counts, ones, ones, ((0, 0),) * len(axes), ones, geometry.groups)

    def one_tap(_: None, tap: Tensor) -> tuple[None, Tensor]:
        starts = [position * gap for position, gap in zip(coordinates(tap, geometry.window), geometry.dilation)]
        met = dynamic_slice_op(x, *starts, axes=axes, sizes=tuple(map(span_of, counts, geometry.stride)))
        met = slice_op(met, starts=(0,) * x.ndim, stops=met.shape, steps=(1, *geometry.stride, 1))
        return None, node.apply(selected(mask, met, 0), y, geometry=pointwise)

    _, taps = scan(one_tap, None, iota((math.prod(geometry.window),), dtypes.int32))
    return reshaped(taps, (*geometry.window, *taps.shape[-2:]))
