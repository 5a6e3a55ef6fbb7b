"""Convolution and pooling, on tensors of shape `(batch, *spatial, channels)`."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import xtensor as xt
from lowering.dtypes import Shape
from lowering.expand.geometry import Geometry, Padding
from xtensor._core.lengths import for_any_lengths, larger, varies
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_integers, to_shape
from xtensor._ops.convolution import conv_op
from xtensor._ops.neural import first_max_op
from xtensor._ops.primitives import reshaped, sum_op, where_op
from xtensor._ops.promote import promoted
from xtensor._ops.windows import slice_along
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, ShapeError
from xtensor.nn._checks import floats, like, per_axis, positive, wide
from xtensor.nn._initial import uniform_parameters
from xtensor.nn._module import Module

_MOST_TAPS = 8  # a longer sliding window is first halved, to keep the graph small


def parse_padding(name: str, padding: Any, rank: int) -> str | Padding:
    if isinstance(padding, str):
        if padding.lower() in ("same", "valid"):
            return padding.lower()
    else:
        entries = padding if isinstance(padding, list | tuple) else [padding] * rank
        sides = [to_integers(name, "padding", entry) for entry in entries]
        if len(sides) == rank and all(len(pair) in (1, 2) and min(pair) >= 0 for pair in sides):
            return tuple([(pair[0], pair[-1]) for pair in sides])
    raise ArgumentError(
        f'[{name}] padding is "same", "valid", a number, or a number or (before, after) pair for each of the {rank} '
        f"spatial axes, with none negative. Got {padding!r}."
    )


def split_padding(totals: list[int]) -> Padding:
    """Divides each axis's padding between its ends. An odd one has more at the far end."""
    return tuple([(total // 2, total - total // 2) for total in totals])


def _geometry(name: str, x: Shape, window: Shape, stride: Any, padding: Any, dilation: Any, groups: int) -> Geometry:
    rank = len(window)
    steps, gaps = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
    geometry = Geometry(x[1:-1], window, steps, ((0, 0),) * rank, gaps, groups)
    padding = parse_padding(name, padding, rank)
    if padding == "same":
        sizes = zip(geometry.lengths, steps, geometry.reach)
        padding = split_padding([larger((n - 1) // step * step + reach - n, 0) for n, step, reach in sizes])
    if not isinstance(padding, str):
        geometry = geometry._replace(padding=padding)
    to_shape(name, (x[0], *[n + sum(pair) for n, pair in zip(geometry.lengths, geometry.padding)], x[-1]))
    if any(n < 1 for n in (*window, *geometry.output_lengths)):
        raise ShapeError(
            f"[{name}] A window that spans {geometry.reach} does not fit the spatial axes {geometry.lengths} of an "
            f"input of shape {x}. Put the channels last, or pad more."
        )
    # A stride past the input changes nothing but the work of the gradient.
    spans = zip(steps, geometry.lengths, geometry.padding)
    return geometry._replace(stride=tuple([step if varies(n) else min(step, n + sum(pair)) for step, n, pair in spans]))


def conv(x: Any, w: Any, stride: Any = 1, padding: Any = "same", dilation: Any = 1, groups: int = 1) -> Tensor:
    """Slides `w`, of shape `(*window, in // groups, out)`, over `x`, of shape `(batch, *spatial, in)`, unflipped.

    There are 1 to 3 spatial axes. `padding` is "valid" (none), "same" (for `ceil(length / stride)` outputs, with an
    odd zero at the end), a number, or a number or `(before, after)` pair for each axis. float32 is used in full,
    never as TF32, by default, and 16-bit floats accumulate in float32.
    """
    x, w = floats("conv", x, w)
    return conv_op(x, w, geometry=_conv_geometry(x.shape, w.shape, stride, padding, dilation, groups))


def _conv_geometry(x: Shape, w: Shape, stride: Any, padding: Any, dilation: Any, groups: Any) -> Geometry:
    groups = positive("conv", "groups", groups)
    if len(x) != len(w) or not 3 <= len(x) <= 5 or x[-1] != w[-2] * groups or w[-1] % groups:
        raise ShapeError(
            f"[conv] An input of shape {x} does not go with a kernel of shape {w} and groups={groups}. They are "
            "(batch, *spatial, in) and (*window, in // groups, out), with 1 to 3 spatial axes, and groups divides out."
        )
    return _geometry("conv", x, w[:-2], stride, padding, dilation, groups)


class Conv(Module):
    """`conv` with a learned `weight` and `bias`. `window` has one length for each spatial axis, as in `(3, 3)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        window: Any,
        stride: Any = 1,
        padding: Any = "same",
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        *,
        key: Any,
        dtype: Any = None,
    ) -> None:
        name = "Conv"
        if not isinstance(window, list | tuple) or not 1 <= len(window) <= 3:
            raise ArgumentError(
                f"[{name}] window has a length for each of 1 to 3 axes, such as (3, 3), not {window!r}."
            )
        rank = len(window)
        inputs, outputs = positive(name, "in_channels", in_channels), positive(name, "out_channels", out_channels)
        self.stride, self.dilation = per_axis(name, "stride", stride, rank), per_axis(name, "dilation", dilation, rank)
        self.padding, self.groups = parse_padding(name, padding, rank), positive(name, "groups", groups)
        if inputs % self.groups or outputs % self.groups:
            raise ArgumentError(f"[{name}] groups ({groups}) must divide both channel counts, {inputs} and {outputs}.")
        shape = (*per_axis(name, "window", window, rank), inputs // self.groups, outputs)
        fan_in = math.prod(shape[:-1])
        self.weight, self.bias = uniform_parameters(name, key, dtype, fan_in, shape, (outputs,) if bias else None)

    def __call__(self, x: Any) -> Tensor:
        x, w, bias = floats("Conv", x, self.weight, self.bias)
        geometry = _conv_geometry(x.shape, w.shape, self.stride, self.padding, self.dilation, self.groups)
        return _biased_conv(x, w, bias, geometry=geometry)


@fused("geometry")
def _biased_conv(x: Tensor, w: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    y = conv_op(x, w, geometry=geometry)
    return y if bias is None else y + bias


def _pool_geometry(name: str, x: Tensor, window: Any, stride: Any, padding: Any) -> Geometry:
    if x.ndim < 3:
        raise ShapeError(f"[{name}] The input is (batch, *spatial, channels), but has shape {x.shape}. Add the axes.")
    window = per_axis(name, "window", window, x.ndim - 2)
    geometry = _geometry(name, x.shape, window, window if stride is None else stride, padding, 1, 1)
    if any(max(pair) >= n for pair, n in zip(geometry.padding, window)) or 0 in geometry.lengths:
        raise ArgumentError(f"[{name}] Padding {geometry.padding} would fill a whole window of {window}. Pad less.")
    return geometry


def max_pool(x: Any, window: Any, stride: Any = None, padding: Any = "valid") -> Tensor:
    """The maximum of each window over the spatial axes of `(batch, *spatial, channels)`. NaN propagates.

    `stride` defaults to `window`, and `padding` is that of `conv`. The gradient goes to the first of ties.
    """
    (x,) = promoted("max_pool", x, accepts="iuf")
    return _max_pool(x, geometry=_pool_geometry("max_pool", x, window, stride, padding))


def avg_pool(x: Any, window: Any, stride: Any = None, padding: Any = "valid") -> Tensor:
    """The mean of each window, with the arguments of `max_pool`. Padding counts as zeros."""
    (x,) = floats("avg_pool", x)
    return _avg_pool(x, geometry=_pool_geometry("avg_pool", x, window, stride, padding))


@fused("geometry")
def _max_pool(x: Tensor, geometry: Geometry) -> Tensor:
    for axis, (low, high) in enumerate(geometry.padding, 1):  # padding with copies of the edge changes no maximum
        if low or high:
            first, last = (slice_along(x, axis, n, n + 1) for n in (0, x.shape[axis] - 1))
            x = xt.concat([first] * low + [x] + [last] * high, axis)
    return _pooled(x, geometry, first_max_op, lambda a, b: where_op((a >= b) | (a != a), a, b))


@fused("geometry")
def _avg_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if xt.config.reproducible:  # a convolution rounds each window's sum once
        ones = xt.ones((*geometry.window, 1, x.shape[-1]), x.dtype.accumulator)
        totals = conv_op(wide(x), ones, geometry=geometry._replace(groups=x.shape[-1] or 1))
    else:
        padded = xt.pad(wide(x), ((0, 0), *geometry.padding, (0, 0))) if any(map(any, geometry.padding)) else wide(x)
        totals = _pooled(padded, geometry, sum_op, operator.add)
    return like(totals / math.prod(geometry.window), x)


@for_any_lengths
def _pooled(x: Tensor, g: Geometry, reduce: Callable[..., Tensor], combine: Callable[..., Tensor]) -> Tensor:
    counts = g.output_lengths
    if all(step == n or count == 1 for step, n, count in zip(g.stride, g.window, counts)):  # the windows tile
        x = x[(slice(None), *[slice(count * n) for count, n in zip(counts, g.window)])]
        tiles = reshaped(x, (x.shape[0], *itertools.chain(*zip(counts, g.window)), x.shape[-1]))
        return reduce(tiles, axes=tuple(range(2, tiles.ndim - 1, 2)))
    for axis in reversed(range(len(counts))):  # the last axis first, so that ties are settled in row-major order
        x = _slide(x, axis + 1, g.window[axis], 1, g.stride[axis], counts[axis], combine)
    return x


def _slide(
    x: Tensor, axis: int, taps: int, gap: int, stride: int, count: int, combine: Callable[..., Tensor]
) -> Tensor:
    """Combines, in order, the `taps` elements `gap` apart in each of `count` windows along `axis`."""
    leading = (slice(None),) * axis

    def tap(n: int) -> Tensor:
        return x[(*leading, slice(n * gap, n * gap + (count - 1) * stride + 1, stride))]

    if taps <= _MOST_TAPS:
        return functools.reduce(combine, map(tap, range(taps)))
    pairs = combine(x[(*leading, slice(-gap))], x[(*leading, slice(gap, None))])
    result = _slide(pairs, axis, taps // 2, 2 * gap, stride, count, combine)
    return combine(result, tap(taps - 1)) if taps % 2 else result
