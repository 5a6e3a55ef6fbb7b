"""Calls to the native extension's convolutions, which take float32 images that are already padded.

XLA's CPU backend would run a depthwise convolution one channel at a time, and an ordinary one well below the rate of a
matrix product. These kernels multiply the zeros of padding like any other element.
"""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.expand.geometry import Geometry
from lowering.expand.native_calls import call_kernel, has_kernels, sum_of_shares
from lowering.stablehlo.builder import Builder, Term
from lowering.stablehlo.ops import CallTraits

# A small kernel's gradient is too little work to split between threads, so its positions are split into shares.
_POSITIONS_OF_A_SHARE = 2048
_ELEMENTS_OF_ALL_SHARES = 2**18

_DEPTHWISE = CallTraits(reproducible=False)
_DENSE = CallTraits(narrow_operands=(dtypes.bfloat16, dtypes.float16), rounds_to_bfloat16=True)


def takes_depthwise(b: Builder, dtype: DType, g: Geometry, kernel: Shape) -> bool:
    return g.groups > 1 and kernel[-2:] == (1, g.groups) and _takes_images(b, dtype, g)


def takes_dense(b: Builder, dtype: DType, g: Geometry) -> bool:
    return g.groups == 1 and b.target.matmul_kernel is not None and _takes_images(b, dtype, g)


def _takes_images(b: Builder, dtype: DType, g: Geometry) -> bool:
    return dtype is dtypes.float32 and len(g.window) <= 2 and has_kernels(b.target)


def convolve(padded: Term, w: Term, g: Geometry, shape: Shape) -> Term:
    name = "depthwise" if g.groups > 1 else f"{padded.builder.target.matmul_kernel}_conv"
    w = w.reshape(_planar_kernel(w.shape))
    return _call(name, padded, w, g, _planar_image(shape)).reshape(shape)


def kernel_gradient(padded: Term, y: Term, g: Geometry, shape: Shape) -> Term:
    y = y.reshape(_planar_image(y.shape))
    if g.groups > 1:
        return _call("depthwise_kernel_gradient", padded, y, g, _planar_kernel(shape)).reshape(shape)
    positions = math.prod(y.shape[:-1])
    shares = max(min(positions // _POSITIONS_OF_A_SHARE, _ELEMENTS_OF_ALL_SHARES // math.prod(shape)), 1)
    name = f"{y.builder.target.matmul_kernel}_conv_kernel_gradient"
    sums = _call(name, padded, y, g, (shares, *_planar_kernel(shape)))
    return sum_of_shares(sums).reshape(shape)


def _call(name: str, padded: Term, other: Term, g: Geometry, shape: Shape) -> Term:
    b = padded.builder
    missing = (1,) * (2 - len(g.window))
    stride_and_dilation = missing + g.stride + missing + g.dilation
    steps = b.concat([b.constant(n, dtypes.int32, (1,)) for n in stride_and_dilation], 0)
    operands = [padded.reshape(_planar_image(padded.shape)), other, steps]
    traits = _DEPTHWISE if g.groups > 1 else _DENSE
    return call_kernel(name, operands, padded.var.type.with_shape(shape), traits)


def _planar_image(shape: Shape) -> Shape:
    """One spatial axis is given to a kernel as the second of two."""
    return shape[:1] + (1,) * (4 - len(shape)) + shape[1:]


def _planar_kernel(shape: Shape) -> Shape:
    return (1,) * (4 - len(shape)) + shape
