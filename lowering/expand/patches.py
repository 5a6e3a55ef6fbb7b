"""Convolutions as matrix products, for CUDA.

A patch is what the window holds at one position of the output, with zeros for the padding. Each result is then a plain
sum of its own products, so a NaN or an infinity reaches only the outputs whose window holds it.

A tap is one position in the window. The taps are counted in row-major order, and a large convolution takes them a few
at a time, which bounds the memory of its patches.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.expand.contraction import general_product
from lowering.expand.geometry import Geometry
from lowering.expand.indexing import gather, read_window, write_window
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

_MOST_PATCH_BYTES = 2**29
_BY_GROUP = ((3,), (2,))  # the batch axes of a product: the groups of the patches, and of the other operand

# Takes the patches of some taps, the first of those taps, the other operand and the result so far.
# Gives the new result.
_Step = Callable[[Term, Term, Term, Term], Term]


def convolve(x: Term, w: Term, g: Geometry, dtype: DType) -> Term:
    """The convolution of `x` (batch, *lengths, channels) with `w` (*window, inputs in a group, outputs)."""
    batch = x.shape[0]
    positions = math.prod(g.output_lengths)
    inputs = w.shape[-2]
    outputs = w.shape[-1] // g.groups
    shape = (batch, positions, g.groups, outputs)

    def step(patches: Term, first_tap: Term, w: Term, total: Term) -> Term:
        weights = read_window(w, [first_tap], (0,), (patches.shape[2],))
        part = _patches_times_weights(patches, weights, total.dtype)
        return part if total.literal is not None else total + part

    w = w.reshape((math.prod(g.window), inputs, g.groups, outputs))
    is_split = _taps_at_once(x, g) < w.shape[0]
    zeros = x.builder.constant(0, dtype.accumulator if is_split else dtype, shape)
    total = _over_the_taps(step, x, w, zeros, g)
    return total.to(dtype).reshape((batch, *g.output_lengths, g.groups * outputs))


def kernel_gradient(x: Term, y: Term, g: Geometry, dtype: DType) -> Term:
    """The gradient of the kernel, from the input `x` and the output's cotangent `y`."""
    b = x.builder
    taps = math.prod(g.window)
    inputs = x.shape[-1] // g.groups
    outputs = y.shape[-1] // g.groups

    def step(patches: Term, first_tap: Term, y: Term, gradient: Term) -> Term:
        part = _patches_times_cotangent(patches, y, dtype)
        return write_window(gradient, part, [first_tap], (0,), (part.shape[0],))

    if not _is_pointwise(g):
        # Without the barrier, XLA would keep the patches of the forward pass in memory until the backward pass.
        x, y = b.emit_many(hlo.optimization_barrier, [x, y], [x.var.type, y.var.type])
    y = y.reshape((y.shape[0], math.prod(g.output_lengths), g.groups, outputs))
    gradient = _over_the_taps(step, x, y, b.constant(0, dtype, (taps, inputs, g.groups, outputs)), g)
    return gradient.reshape((*g.window, inputs, g.groups * outputs))


def _taps_at_once(x: Term, g: Geometry) -> int:
    bytes_of_a_tap = x.shape[0] * math.prod(g.output_lengths) * x.shape[-1] * x.dtype.bits // 8
    return min(max(_MOST_PATCH_BYTES // bytes_of_a_tap, 1), math.prod(g.window))


def _over_the_taps(step: _Step, x: Term, other: Term, result: Term, g: Geometry) -> Term:
    """Applies `step` to the patches of every tap, in a loop if they do not fit at once."""
    b = x.builder
    taps = math.prod(g.window)
    count = _taps_at_once(x, g)
    in_the_loop = 0 if count == taps else taps - taps % count

    def trip(first_tap: Term, x: Term, other: Term, result: Term) -> list[Term]:
        result = step(_patches(x, g, first_tap, count), first_tap, other, result)
        return [first_tap + count, x, other, result]

    if in_the_loop:
        state = [b.constant(0, dtypes.int32), x, other, result]
        result = b.loop(state, lambda first_tap, *_: first_tap < in_the_loop, trip)[-1]
    if in_the_loop < taps:
        first_tap = b.constant(in_the_loop, dtypes.int32)
        result = step(_patches(x, g, first_tap, taps - in_the_loop), first_tap, other, result)
    return result


def _is_pointwise(g: Geometry) -> bool:
    """Whether the patches are the input itself."""
    return max(*g.window, *g.stride) == 1 and not any(map(any, g.padding))


def _patches(x: Term, g: Geometry, first_tap: Term, count: int) -> Term:
    """What `count` taps meet, as (batch, position, tap, group, channel in the group)."""
    b = x.builder
    batch, *_, channels = x.shape
    shape = (batch, math.prod(g.output_lengths), count, g.groups, channels // g.groups)
    if _is_pointwise(g):
        return x.reshape(shape)
    pixel, inside = _pixels_met(first_tap, shape[1:3], g)
    pixels = x.reshape((batch, math.prod(g.lengths), channels))
    met = gather(pixels, pixel.broadcast((*shape[:3], 1), (1, 2)), (1,), 1)
    if inside is not None:
        met = b.select(inside.broadcast(met.shape, (1, 2)), met, 0)
    return met.reshape(shape)


def _pixels_met(first_tap: Term, grid: Shape, g: Geometry) -> tuple[Term, Term | None]:
    """By (position, tap): the row-major index of the input's pixel, and whether it lies inside the padding.

    The second is None if there is no padding.
    """
    b = first_tap.builder
    padded_lengths = [n + max(low, 0) + max(high, 0) for n, (low, high) in zip(g.lengths, g.padding)]
    index = dtypes.counting_to(math.prod(padded_lengths) + 1)
    positions = _coordinates(b.iota(grid, index, 0), g.output_lengths)
    taps = _coordinates(b.iota(grid, index, 1) + first_tap.to(index).broadcast(grid), g.window)
    pixel = b.constant(0, index, grid)
    inside = None
    for axis, (length, (low, high)) in enumerate(zip(g.lengths, g.padding)):
        coordinate = positions[axis] * g.stride[axis] + taps[axis] * g.dilation[axis] - low
        pixel = pixel * length + coordinate
        if max(low, high) > 0:
            in_range = (coordinate >= 0) & (coordinate < length)
            inside = in_range if inside is None else inside & in_range
    return pixel, inside


def _coordinates(flat: Term, shape: Shape) -> list[Term]:
    """The coordinates in `shape` of a row-major index."""
    coordinates = []
    for length in reversed(shape[1:]):
        coordinates.append(flat.builder.map(hlo.remainder, flat, flat.like(length)))
        flat = flat / length
    return [flat, *coordinates[::-1]]


def _patches_times_weights(patches: Term, weights: Term, dtype: DType) -> Term:
    """`weights` are (tap, input, group, output), and the result is (batch, position, group, output)."""
    if _is_depthwise(weights):
        weights = _without(weights, 3).transpose((0, 2, 1))
        sums = _fused_sum(patches, weights.broadcast(patches.shape), (2, 4), dtype)
        return sums.reshape((*sums.shape, 1))
    if weights.shape[2] == 1:  # a plain product, into which a transpose of the weights can be folded
        taps_and_inputs = ((2, 3), (0, 1))
        no_batch = ((), ())
        product = general_product(_without(patches, 3), _without(weights, 2), taps_and_inputs, no_batch, dtype)
        return product.reshape((*patches.shape[:2], *weights.shape[2:]))
    product = general_product(patches, weights, ((2, 4), (0, 1)), _BY_GROUP, dtype)
    return product.transpose((1, 2, 0, 3))


def _patches_times_cotangent(patches: Term, y: Term, dtype: DType) -> Term:
    """`y` is (batch, position, group, output), and the result is (tap, input, group, output)."""
    if _is_depthwise(y):
        y = _without(y, 3).broadcast(patches.shape, (0, 1, 3))
        sums = _fused_sum(patches, y, (0, 1), dtype).transpose((0, 2, 1))
        return sums.reshape((*sums.shape, 1))
    batch_and_position = ((0, 1), (0, 1))
    product = general_product(patches, y, batch_and_position, _BY_GROUP, dtype)
    return product.transpose((1, 2, 0, 3))


def _without(x: Term, axis: int) -> Term:
    """Removes an axis of length 1."""
    return x.reshape(x.shape[:axis] + x.shape[axis + 1 :])


def _is_depthwise(factor: Term) -> bool:
    """Whether each group has one output, so that a matrix product would read each element of the patches only once."""
    return factor.shape[-1] == 1


def _fused_sum(x: Term, y: Term, axes: Shape, dtype: DType) -> Term:
    """A sum of products as one kernel, which stores no patches."""
    wide = dtype.accumulator
    return (x.to(wide) * y.to(wide)).sum(axes).plus_zero().to(dtype)
