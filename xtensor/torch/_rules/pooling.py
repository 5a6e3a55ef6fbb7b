"""Pooling over the last axes of a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import xtensor as xt
from xtensor import Tensor
from xtensor._core.lengths import smaller, varies
from xtensor.torch._rules.operands import along, cast, channels_first, channels_last, per_axis, positions, widened
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule

Sizes = int | Sequence[int]


class _Window(NamedTuple):
    """How a window slides along one axis of `length` elements."""

    length: int
    taps: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def outputs(self) -> int:
        """With `ceil_mode`, a last window that does not fit counts, unless it would start in the padding."""
        room = self.length + 2 * self.padding - self.dilation * (self.taps - 1) - 1
        if not self.ceil_mode:
            return room // self.stride + 1
        return smaller(-(-room // self.stride), (self.length + self.padding - 1) // self.stride) + 1

    @property
    def after(self) -> int:
        """Padding at the end that holds the last window. For a length that varies, it is the most that any needs."""
        if varies(self.length):
            return self.padding + (self.stride - 1 if self.ceil_mode else 0)
        end = (self.outputs - 1) * self.stride + self.dilation * (self.taps - 1) + 1
        return max(end - self.length - self.padding, 0)

    def counted(self, counts_padding: bool) -> np.ndarray:
        """How many elements of each window an average counts. It has one entry if that is the same for all."""
        if varies(self.length) and not self.ceil_mode and (counts_padding or not self.padding):
            return np.array([self.taps])
        starts = np.arange(self.outputs) * self.stride - self.padding
        margin = self.padding if counts_padding else 0
        return np.minimum(starts + self.taps, self.length + margin) - np.maximum(starts, -margin)

    def slide(self, x: Tensor, axis: int, fill: Tensor) -> list[Tensor]:
        """For each tap, the element that it sees in every window."""
        span = (self.outputs - 1) * self.stride + 1
        widths = [(self.padding, self.after) if each == axis else (0, 0) for each in range(x.ndim)]
        padded = xt.pad(x, widths, constant_values=fill)
        starts = [tap * self.dilation for tap in range(self.taps)]
        return [along(padded, axis, slice(start, start + span, self.stride)) for start in starts]


def _rank(call: AtenCall) -> int:
    return 3 if "3d" in call.op else 2


def _windows(
    call: AtenCall, x: Tensor, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> dict[int, _Window]:
    """The window on each pooled axis."""
    rank = _rank(call)
    settings = [per_axis(each, rank) for each in (size, stride or size, padding, dilation)]
    return {
        axis: _Window(x.shape[axis], taps, step, margin, gap, ceil_mode)
        for axis, (taps, step, margin, gap) in enumerate(zip(*settings), x.ndim - rank)
    }


@rule("avg_pool2d", "avg_pool3d")
def _average_pool(
    call: AtenCall,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    """xtensor divides by the size of a whole window, so a mean with another divisor is scaled afterward."""
    if x.dtype.kind != "f":
        raise UnsupportedArguments(f"It takes real floats, not {x.dtype}.")
    if x.ndim == _rank(call) + 1:
        return _average_pool(call, x[None], size, stride, padding, ceil_mode, counts_padding, divisor)[0]
    windows = _windows(call, x, size, stride, padding, 1, ceil_mode).values()
    widths = [(0, 0), *[(window.padding, window.after) for window in windows]]
    areas = np.ones((), np.int64)
    for window in windows:
        areas = np.multiply.outer(areas, window.counted(counts_padding))
    taps = tuple(window.taps for window in windows)
    padded = xt.pad(widened(channels_last(call, x)), [*widths, (0, 0)])
    means = xt.nn.avg_pool(padded, taps, tuple(window.stride for window in windows))
    scales = math.prod(taps) / np.asarray(areas if divisor is None else divisor)
    if (scales != 1).any():
        means = means * xt.asarray(scales[..., None], means.dtype)
    return channels_first(call, cast(means, x.dtype))


@rule("avg_pool2d_backward", "avg_pool3d_backward")
def _average_pool_gradient(call: AtenCall, cotangent: Tensor, x: Tensor, *settings: Any) -> Tensor:
    (gradient,) = xt.vjp(lambda x: _average_pool(call, x, *settings), widened(x))[1](widened(cotangent))
    return gradient


@rule("max_pool2d_with_indices", "max_pool3d_with_indices")
def _max_pool(
    call: AtenCall,
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """The index is a flat position in the pooled axes: that of the first largest element, or of the last NaN."""
    windows = _windows(call, x, size, stride, padding, dilation, ceil_mode)
    best, order = call.transposes.untransposed(x)
    lowest = cast(-math.inf if x.dtype.kind == "f" else xt.iinfo(x.dtype).min, x.dtype)
    index_dtype = xt.int32 if x.size < 2**31 else xt.int64
    flat = sum(positions(x.shape[a], order.index(a), x.ndim) * math.prod(x.shape[a + 1 :]) for a in windows)
    where = xt.broadcast_to(cast(flat, index_dtype), best.shape)
    for axis in reversed(windows):  # the last axis first, so that ties are settled in row-major order
        values = windows[axis].slide(best, order.index(axis), lowest)
        places = windows[axis].slide(where, order.index(axis), cast(-1, index_dtype))
        best = values[0]
        where = places[0]
        for value, place in zip(values[1:], places[1:]):
            wins = (value > best) | (value != value) | (where < 0)
            best = xt.where(wins, value, best)
            where = xt.where(wins, place, where)
    return call.transposes.restored(best, order), call.transposes.restored(cast(where, xt.int64), order)


@rule("max_pool2d_with_indices_backward", "max_pool3d_with_indices_backward")
def _max_pool_gradient(call: AtenCall, cotangent: Tensor, x: Tensor, *rest: Tensor) -> Tensor:
    indices = rest[-1]
    rank = _rank(call)
    planes = math.prod(x.shape[:-rank])
    area = math.prod(x.shape[-rank:])
    pooled = (planes, math.prod(indices.shape[-rank:]))
    terms = widened(cotangent).reshape(pooled)
    index = positions(planes, 0, 2), indices.reshape(pooled)
    return xt.zeros((planes, area), terms.dtype).at[index].add(terms, mode="drop").reshape(x.shape)
