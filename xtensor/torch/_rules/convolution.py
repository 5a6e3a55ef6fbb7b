"""Convolutions and their gradients. xtensor has the channels last, and its results stay so for the ops that follow."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from xtensor import Tensor
from xtensor.torch._rules.operands import cast, channels_first, channels_last, per_axis, widened
from xtensor.torch._rules.table import AtenCall, UnsupportedArguments, rule


def _kernel_order(weight: Tensor) -> tuple[int, ...]:
    """From PyTorch's `(out, in, *window)` to xtensor's `(*window, in, out)`."""
    return *range(2, weight.ndim), 1, 0


def _convolve(
    x: Tensor,
    kernel: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    if x.dtype.kind != "f":
        raise UnsupportedArguments(f"It takes real floats, not {x.dtype}.")
    rank = x.ndim - 2
    geometry = per_axis(stride, rank), per_axis(padding, rank), per_axis(dilation, rank), groups
    if not transposed:
        return xt.nn.conv(x, kernel, *geometry)
    strides, widths, dilations, _ = geometry
    extra = per_axis(output_padding, rank)
    if all(added < step for added, step in zip(extra, strides)):
        return xt.nn.conv_transpose(x, kernel, *geometry, extra)
    # PyTorch also allows an output padding below the dilation, so the whole result is padded and then cropped.
    whole = xt.nn.conv_transpose(x, kernel, strides, (0,) * rank, dilations, groups)
    padded = xt.pad(whole, [(0, 0), *[(0, added) for added in extra], (0, 0)])
    return padded[:, *[slice(width, length - width) for width, length in zip(widths, padded.shape[1:])]]


def _multiply_pixels(x: Tensor, matrix: Tensor, stride: Sequence[int], *_: object) -> Tensor:
    steps = [slice(None, None, step) for step in per_axis(stride, x.ndim - 2)]
    return x[:, *steps] @ matrix.T


def _is_pointwise(
    weight: Tensor, stride: object, padding: Sequence[int], dilation: object, transposed: bool, _: object, groups: int
) -> bool:
    """Such a convolution is a matrix product, which can read the weights where they lie."""
    has_one_tap = math.prod(weight.shape[2:]) == 1
    return weight.dtype.kind == "f" and has_one_tap and groups == 1 and not any(padding) and not transposed


def _form(call: AtenCall, weight: Tensor, geometry: Sequence[Any]) -> tuple[Callable[..., Tensor], Tensor]:
    """The function that convolves, and the weights as it takes them."""
    if _is_pointwise(weight, *geometry):
        return _multiply_pixels, weight.reshape(weight.shape[:2])
    return _convolve, call.transposes.permuted(weight, _kernel_order(weight))


@rule("convolution")
def _convolution(call: AtenCall, x: Tensor, weight: Tensor, bias: Tensor | None, *geometry: Any) -> Tensor:
    convolve, kernel = _form(call, weight, geometry)
    x = channels_last(call, x)
    if bias is None:
        return channels_first(call, convolve(x, kernel, *geometry))
    y = convolve(widened(x), widened(kernel), *geometry) + widened(bias)  # in float32, so that it is rounded once
    return channels_first(call, cast(y, call.dtype))


@rule("convolution_backward")
def _convolution_gradients(
    call: AtenCall, cotangent: Tensor, x: Tensor, weight: Tensor, bias_shape: object, *rest: Any
) -> list[Tensor | None]:
    *geometry, mask = rest
    convolve, kernel = _form(call, weight, geometry)
    cotangent = channels_last(call, cotangent)
    _, pull_back = xt.vjp(lambda x, kernel: convolve(x, kernel, *geometry), channels_last(call, x), kernel)
    of_x, of_kernel = pull_back(cotangent)
    if convolve is _multiply_pixels:
        of_weight = of_kernel.reshape(weight.shape)
    else:
        of_weight = call.transposes.restored(of_kernel, _kernel_order(weight))
    of_bias = xt.sum(widened(cotangent), tuple(range(cotangent.ndim - 1)))
    gradients = channels_first(call, of_x), of_weight, of_bias
    return [gradient if is_wanted else None for gradient, is_wanted in zip(gradients, mask)]
