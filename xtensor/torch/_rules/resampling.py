"""Reading an image between its pixels: at the points of a grid, or resized with antialiasing.

PyTorch writes every other kind of `interpolate` as indexing while it traces.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Sequence

import numpy as np

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._rules.operands import cast, positions, widened
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule

# These are PyTorch's numbers for the kinds of interpolation, and for what lies outside the image.
_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _near_cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, up to a distance of 1. `slope` is its slope there."""
    return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1


def _far_cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' kernel, between the distances 1 and 2."""
    return ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope


def _folded(place: Tensor, length: int, outside: int, align_corners: bool) -> Tensor:
    """Brings a coordinate into the image. On the border its derivative is zero."""
    if outside == _ZEROS:
        return place
    if outside == _REFLECTION and length > 1:
        low = 0.0 if align_corners else -0.5
        span = length - 1 if align_corners else length
        distance = xt.where(place < low, low - place, place - low)
        extra = distance % span
        place = xt.where(xt.floor(distance / span) % 2 == 0, extra + low, span - extra + low)
    return xt.where(place > 0, xt.where(place < length - 1, place, length - 1), 0)


def _taps(
    point: Tensor, length: int, kind: int, outside: int, align_corners: bool
) -> list[tuple[Tensor, Tensor | float]]:
    """The pixels on one axis that make up the value at each point, with their weights. The image spans -1 to 1."""
    place = (point + 1) * ((length - 1) / 2) if align_corners else (point + 1) * (length / 2) - 0.5
    if kind != _CUBIC:
        place = _folded(place, length, outside, align_corners)
    if kind == _NEAREST:
        return [(xt.round(place), 1.0)]
    left = xt.floor(place)
    past = place - left
    if kind == _LINEAR:
        return [(left, 1 - past), (left + 1, past)]
    slope = -0.75
    weights = (
        _far_cubic(past + 1, slope),
        _near_cubic(past, slope),
        _near_cubic(1 - past, slope),
        _far_cubic(2 - past, slope),
    )
    return [(_folded(left + step, length, outside, align_corners), weight) for step, weight in enumerate(weights, -1)]


@rule("grid_sampler_2d", "grid_sampler_3d")
def _sampled(call: AtenCall, x: Tensor, grid: Tensor, kind: int, outside: int, align_corners: bool) -> Tensor:
    """A point of the grid has its coordinate on the last axis first."""
    lengths = x.shape[2:]
    image = xt.moveaxis(widened(x), 1, -1)
    points = xt.unstack(widened(grid), -1)[::-1]
    example = positions(x.shape[0], 0, grid.ndim - 1)
    terms = []
    for corner in itertools.product(*[_taps(*axis, kind, outside, align_corners) for axis in zip(points, lengths)]):
        places, weights = zip(*corner)
        is_inside = functools.reduce(operator.and_, [(at >= 0) & (at < length) for at, length in zip(places, lengths)])
        pixels = image.at[(example, *[cast(at, xt.int64) for at in places])].get(mode="clip")
        weight = cast(math.prod(weights), image.dtype)
        terms.append(xt.where(is_inside[..., None], pixels, 0) * weight[..., None])
    return xt.moveaxis(functools.reduce(operator.add, terms), -1, 1)


@rule("grid_sampler_2d_backward", "grid_sampler_3d_backward")
def _sampling_gradients(
    call: AtenCall,
    cotangent: Tensor,
    x: Tensor,
    grid: Tensor,
    kind: int,
    outside: int,
    align_corners: bool,
    mask: Sequence[bool],
) -> tuple[Tensor | None, Tensor]:
    def sample(x: Tensor, grid: Tensor) -> Tensor:
        return _sampled(call, x, grid, kind, outside, align_corners)

    _, pull_back = xt.vjp(sample, widened(x), widened(grid))
    of_x, of_grid = pull_back(widened(cotangent))
    return of_x if mask[0] else None, of_grid


def _smoothed(x: Tensor, axis: int, count: int, step: float, is_cubic: bool) -> Tensor:
    """Resizes one axis. New pixels are `step` old ones apart, and the kernel is stretched where that is over 1."""
    stretch = max(step, 1.0)
    reach = stretch * (2 if is_cubic else 1)
    centres = (np.arange(count)[:, None] + 0.5) * step
    starts = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
    ends = np.minimum((centres + reach + 0.5).astype(np.int64), x.shape[axis])
    places = starts + np.arange((ends - starts).max())
    distance = xt.asarray(abs(places + 0.5 - centres) / stretch)
    if is_cubic:
        weights = xt.where(distance < 1, _near_cubic(distance, -0.5), _far_cubic(xt.minimum(distance, 2), -0.5))
    else:
        weights = xt.maximum(1 - distance, 0)
    weights = xt.where(places < ends, weights, 0)
    totals = xt.sum(weights, 1, keepdims=True)
    weights = cast(weights / xt.where(totals == 0, 1, totals), x.dtype)
    shape = places.shape + (1,) * (x.ndim - axis - 1)
    pixels = xt.where((places < ends).reshape(shape), xt.take(x, places, axis, mode="clip"), 0)
    return xt.sum(pixels * weights.reshape(shape), axis + 1)


@rule("_upsample_bilinear2d_aa.default", "_upsample_bicubic2d_aa.default")
def _antialiased(call: AtenCall, x: Tensor, size: Sequence[int], align_corners: bool, *scales: float | None) -> Tensor:
    if x.dtype.kind != "f":
        raise UnsupportedArguments(f"It takes real floats, not {x.dtype}.")
    result = widened(x)
    for axis, count, scale in reversed(list(itertools.zip_longest((2, 3), size, scales))):
        length = x.shape[axis]
        if align_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / scale if scale else length / count
        if count != length:
            result = _smoothed(result, axis, count, step, "cubic" in call.op)
    return result


@rule("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward")
def _antialiasing_gradient(
    call: AtenCall,
    cotangent: Tensor,
    size: Sequence[int],
    shape: Sequence[int],
    align_corners: bool,
    *scales: float | None,
) -> Tensor:
    cotangent = widened(cotangent)
    zeros = xt.zeros(tuple(shape), cotangent.dtype)
    (gradient,) = xt.vjp(lambda x: _antialiased(call, x, size, align_corners, *scales), zeros)[1](cotangent)
    return gradient
