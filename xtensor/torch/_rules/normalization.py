"""Layer, group and batch norms. Each gives the statistics that PyTorch saves for its gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._layouts import Order
from xtensor.torch._rules.operands import cast, widened
from xtensor.torch._rules.table import AtenCall, rule

Axes = tuple[int, ...]


def _moments(x: Tensor, axes: Axes) -> tuple[Tensor, Tensor]:
    """The squares are summed as they are made. Their difference is reversed: shared with the caller's, it is stored."""
    mean = xt.mean(x, axes, keepdims=True)
    deviations = mean - x
    return mean, xt.sum(deviations * deviations, axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)


def _gain(variance: Tensor, eps: float) -> Tensor:
    return 1 / xt.sqrt(variance + eps)


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    if weight is not None:
        y = y * cast(weight, y.dtype).reshape(shape)
    return y if bias is None else y + cast(bias, y.dtype).reshape(shape)


def _through_statistics(cotangent: Tensor, normalized: Tensor, gain: Tensor, axes: Axes) -> Tensor:
    """The gradient for the operand of `normalized = (x - mean) * gain`, where the statistics depend on `x` too."""
    slope = xt.mean(cotangent * normalized, axes, keepdims=True)
    return gain * (cotangent - xt.mean(cotangent, axes, keepdims=True) - normalized * slope)


def _wanted(gradients: Sequence[Tensor], mask: Sequence[bool]) -> list[Tensor | None]:
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask)]


def _last_axes(x: Tensor, shape: Sequence[int]) -> Axes:
    return tuple(range(x.ndim - len(shape), x.ndim))


@rule("native_layer_norm")
def _layer_norm(
    call: AtenCall, x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    x = widened(x)
    mean, variance = _moments(x, _last_axes(x, shape))
    gain = _gain(variance, eps)
    return _affine((x - mean) * gain, weight, bias, shape), mean, gain


@rule("native_layer_norm_backward")
def _layer_norm_gradients(
    call: AtenCall,
    cotangent: Tensor,
    x: Tensor,
    shape: Sequence[int],
    mean: Tensor,
    gain: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mask: Sequence[bool],
) -> list[Tensor | None]:
    cotangent = widened(cotangent)
    normalized = (widened(x) - widened(mean)) * widened(gain)
    axes = _last_axes(x, shape)
    others = tuple(range(x.ndim - len(shape)))
    of_x = _through_statistics(_affine(cotangent, weight, None, shape), normalized, widened(gain), axes)
    return _wanted([of_x, xt.sum(cotangent * normalized, others), xt.sum(cotangent, others)], mask)


@rule("native_group_norm")
def _group_norm(
    call: AtenCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grouped = widened(x).reshape(batch, groups, channels // groups, area)
    mean, variance = _moments(grouped, (2, 3))
    gain = _gain(variance, eps)
    y = _affine((grouped - mean) * gain, weight, bias, (groups, channels // groups, 1))
    return y.reshape(x.shape), mean.reshape(batch, groups), gain.reshape(batch, groups)


@rule("native_group_norm_backward")
def _group_norm_gradients(
    call: AtenCall,
    cotangent: Tensor,
    x: Tensor,
    mean: Tensor,
    gain: Tensor,
    weight: Tensor | None,
    batch: int,
    channels: int,
    area: int,
    groups: int,
    mask: Sequence[bool],
) -> list[Tensor | None]:
    shape = (batch, groups, channels // groups, area)
    cotangent = widened(cotangent).reshape(shape)
    gain = widened(gain).reshape(batch, groups, 1, 1)
    normalized = (widened(x).reshape(shape) - widened(mean).reshape(gain.shape)) * gain
    of_x = _through_statistics(_affine(cotangent, weight, None, (*shape[1:3], 1)), normalized, gain, (2, 3))
    of_weight = xt.sum(cotangent * normalized, (0, 3)).reshape(channels)
    return _wanted([of_x.reshape(x.shape), of_weight, xt.sum(cotangent, (0, 3)).reshape(channels)], mask)


class _Channels:
    """Where the channels of a batch norm's operand lie in memory."""

    def __init__(self, call: AtenCall, x: Tensor) -> None:
        self._transposes = call.transposes
        self.order: Order = call.transposes.untransposed(x)[1]
        self.others = tuple(place for place, axis in enumerate(self.order) if axis != 1)
        self.shape = tuple(x.shape[1] if axis == 1 else 1 for axis in self.order)
        self.count = math.prod(length for axis, length in enumerate(x.shape) if axis != 1)

    def operand(self, x: Tensor) -> Tensor:
        return widened(self._transposes.permuted(x, self.order))

    def result(self, y: Tensor, like: Tensor) -> Tensor:
        return self._transposes.restored(cast(y, like.dtype), self.order)


@rule("_native_batch_norm_legit_functional")
def _batch_norm(
    call: AtenCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    """The last two results are the new running statistics."""
    if not training:
        results = _with_running_statistics(call, x, weight, bias, running_mean, running_variance, momentum, eps)
        return *results, running_mean, running_variance
    y, mean, gain, variance = _over_batch(call, x, weight, bias, eps)
    count = _Channels(call, x).count
    unbiased = variance * count / (count - 1)
    new_mean = mean * momentum + cast(running_mean, mean.dtype) * (1 - momentum)
    new_variance = unbiased * momentum + cast(running_variance, mean.dtype) * (1 - momentum)
    return y, mean, gain, new_mean, new_variance


def _over_batch(
    call: AtenCall, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    channels = _Channels(call, x)
    values = channels.operand(x)
    mean, variance = _moments(values, channels.others)
    gain = _gain(variance, eps)
    y = _affine((values - mean) * gain, weight, bias, channels.shape)
    return channels.result(y, x), mean.reshape(-1), gain.reshape(-1), variance.reshape(-1)


@rule("_native_batch_norm_legit.no_stats")
def _batch_norm_alone(
    call: AtenCall, x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool, momentum: float, eps: float
) -> tuple[Tensor, ...]:
    return _over_batch(call, x, weight, bias, eps)[:3]


@rule("_native_batch_norm_legit_no_training")
def _with_running_statistics(
    call: AtenCall,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: float,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    channels = _Channels(call, x)
    values = channels.operand(x)
    mean = cast(mean, values.dtype)
    gain = _gain(cast(variance, values.dtype), eps)
    y = _affine((values - mean.reshape(channels.shape)) * gain.reshape(channels.shape), weight, bias, channels.shape)
    assert isinstance(call.traced, tuple | list)
    saved = slice(None) if call.traced[1].numel() else slice(0)  # on the CPU, PyTorch saves empty statistics
    return channels.result(y, x), mean[saved], gain[saved]


@rule("native_batch_norm_backward")
def _batch_norm_gradients(
    call: AtenCall,
    cotangent: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    mean: Tensor,
    gain: Tensor,
    training: bool,
    eps: float,
    mask: Sequence[bool],
) -> list[Tensor | None]:
    channels = _Channels(call, x)
    values = channels.operand(x)
    cotangent = channels.operand(cotangent)
    if not training:
        mean = running_mean
        gain = _gain(cast(running_variance, values.dtype), eps)
    gain = cast(gain, values.dtype).reshape(channels.shape)
    mean = cast(mean, values.dtype).reshape(channels.shape)
    of_weight = xt.sum(cotangent * (values - mean), channels.others, keepdims=True) * gain
    of_bias = xt.sum(cotangent, channels.others, keepdims=True)
    if training:
        # The difference is reversed here. If both uses shared one, it would be stored.
        cotangent = cotangent - of_bias / channels.count + (mean - values) * (of_weight * gain / channels.count)
    of_x = channels.result(cotangent * _affine(gain, weight, None, channels.shape), x)
    return _wanted([of_x, of_weight.reshape(-1), of_bias.reshape(-1)], mask)
