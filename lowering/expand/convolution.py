"""Convolution and its two transposes, on channels-last tensors.

On CUDA they are matrix products, which `patches.py` builds. With the `fast_convolution` permission they take the forms
that XLA rewrites into cuDNN's calls. On the CPU most go to the kernels of `native_convolution.py`. For the rest, the
transposes avoid input dilation and batch groups, which XLA's fast kernels do not take. They also order the axes
themselves, since XLA's own reordering leaves copies behind while its simplifier is off.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.expand import native_convolution, patches
from lowering.expand.contraction import product_dtypes, result_of_library, summed_products
from lowering.expand.conversion import convert
from lowering.expand.exact_products import windows_dot
from lowering.expand.geometry import Geometry
from lowering.expand.indexing import read_window, write_window
from lowering.expand.native_convolution import takes_dense, takes_depthwise
from lowering.expand.reduction import branches_cheaply, unless_none
from lowering.ir.ops import TracedOp
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Builder, Term

_CHANNELS_LAST = ("b*f", "*io", "b*f")
_MOST_TERMS = 2**23  # of a sum in float32, which stalls at 2**24 if they are added one by one
_MOST_PATCH_TAPS = 64  # each is an op to compile


def _by_patches(b: Builder) -> bool:
    """Whether to keep a convolution from cuDNN, whose engines may spread a NaN or keep 16-bit partial sums."""
    return b.backend == "cuda" and not b.allowed.fast_convolution


def _sums_patches(b: Builder, dtype: DType, g: Geometry) -> bool:
    """Whether each result is a plain sum over its window, with the zeros of padding among its factors."""
    return _by_patches(b) or takes_dense(b, dtype, g)


def _forward(x: Term, w: Term, g: Geometry, dtype: DType) -> Term:
    if _by_patches(x.builder):
        return patches.convolve(x, w, g, dtype)
    shape = (x.shape[0], *g.output_lengths, w.shape[-1])
    if takes_dense(x.builder, x.dtype, g):
        return native_convolution.convolve(_padded_input(x, g), w, g, shape)
    steps = {"window_strides": g.stride, "rhs_dilation": g.dilation}
    return _convolve(x, w, shape, dtype, g.padding, _CHANNELS_LAST, g.groups, 1, **steps)


def _unstrided(x: Term, w: Term, padding: Sequence[tuple[int, int]], groups: int) -> Geometry:
    ones = (1,) * len(padding)
    return Geometry(x.shape[1:-1], w.shape[:-2], ones, tuple(padding), ones, groups)


def _convolve(
    x: Term,
    w: Term,
    shape: Shape,
    dtype: DType,
    padding: Sequence[tuple[int, int]],
    labels: tuple[str, str, str],
    feature_groups: int,
    batch_groups: int,
    **steps: Shape,
) -> Term:
    if x.builder.backend == "cpu" and any(low < 0 for low, _ in padding):
        # The CPU's kernel would read past the end of a row.
        gaps = [step - 1 for step in steps.pop("lhs_dilation", (1,) * len(padding))]
        x = _padded(x, ((0, 0), *padding, (0, 0)), (0, *gaps, 0))
        padding = [(0, 0)] * len(padding)
    if feature_groups > 1 and x.builder.backend == "cpu" and x.dtype is not dtypes.float32:
        one_group = (*shape[:-1], shape[-1] // feature_groups)

        def convolve_group(x: Term, w: Term) -> Term:
            return _convolve(x, w, one_group, dtype, padding, labels, 1, 1, **steps)

        return _group_by_group(x, w, shape, feature_groups, convolve_group)
    full_precision = not (x.builder.allowed.tf32 or x.dtype.narrow)
    groups = {"feature_groups": feature_groups, "batch_groups": batch_groups}
    params = {"labels": labels, "padding": tuple(padding), "full_precision": full_precision, **groups, **steps}
    return x.builder.emit(hlo.convolution, [x, w], shape, dtype, **params)


def _group_by_group(x: Term, w: Term, shape: Shape, groups: int, convolve: Callable[[Term, Term], Term]) -> Term:
    """Outside float32, XLA's CPU backend fills the kernel with zeros between the groups, so a NaN would cross them."""
    b = x.builder

    def step(group: Term, x: Term, w: Term, y: Term) -> list[Term]:
        def channels_of(z: Term) -> tuple[list[Term], Shape, Shape]:
            """The starts, axes and sizes of this group's window."""
            width = z.shape[-1] // groups
            return [group * width], (z.ndim - 1,), (width,)

        following = group + 1
        part = convolve(read_window(x, *channels_of(x)), read_window(w, *channels_of(w)))
        return [following, x, w, write_window(y, part, *channels_of(y))]

    state = [b.constant(0, dtypes.int32), x, w, b.constant(0, x.dtype, shape)]
    return b.loop(state, lambda group, *_: group < groups, step)[-1]


_Form = Callable[[Term, Term, Geometry, Shape, DType], Term]


def _may_skip_padding(b: Builder) -> bool:
    """Whether a zero of padding times an infinity may be 0. With `simplify`, XLA itself may remove a NaN."""
    if b.backend == "cuda" and b.allowed.fast_convolution:
        return True
    return b.allowed.simplify or (b.allowed.no_nans and b.allowed.no_infs)


def _takes_phases(b: Builder, g: Geometry) -> bool:
    """Whether the input's gradient is computed by `_input_gradient_by_phase`."""
    return (b.backend == "cpu" or _by_patches(b)) and max(g.stride) > 1 and max(g.dilation) == 1


def _meets_padding(b: Builder, g: Geometry, backward: bool) -> Term:
    """Whether each tap meets an inserted zero and no element, as a mask of shape (*positions, *window).

    The positions are the output's, or the input's if `backward` is set.
    """
    rank = len(g.window)
    lengths = g.lengths if backward else g.output_lengths
    shape = (*lengths, *g.window)
    misses = []
    for axis in range(rank):
        step = g.stride[axis]
        low, _ = g.padding[axis]
        position = b.iota(shape, dtypes.int32, axis)
        tap = b.iota(shape, dtypes.int32, rank + axis) * g.dilation[axis]
        if backward:
            met = position + low - tap
            last = (g.output_lengths[axis] - 1) * step
        else:
            met = position * step + tap - low
            last = g.lengths[axis] - 1
        misses += [met < 0, met > last]
        if backward:  # there are zeros between the outputs too
            misses.append(b.map(hlo.remainder, met, met.like(step)).ne(0))
    return functools.reduce(operator.or_, misses)


def _with_padding_multiplied(result: Term, op: TracedOp, factor: Term, g: Geometry, fed: DType) -> Term:
    """A kernel may skip the zeros of padding. This puts NaN where they meet an infinity or NaN of `factor`."""
    b = result.builder
    backward = op is conv_input_gradient_op
    padded = any(map(any, g.padding)) or (backward and max(*g.window, *g.stride) > 1)
    in_the_patches = _sums_patches(b, fed, g) and not (backward and _takes_phases(b, g))
    if not padded or in_the_patches or _may_skip_padding(b):
        return result

    # The grid's axes are (*positions, *taps, channel). `factor` has either the positions or the taps.
    rank = len(g.window)
    channels = result.shape[-1]
    lengths = g.lengths if backward else g.output_lengths
    grid = (*lengths, *g.window, channels)
    positions = range(rank)
    taps = range(rank, 2 * rank)
    if op is conv_kernel_gradient_op:
        factor_axes = positions
        spoiled_shape = (*g.window, channels)
        result_axes = (*range(rank), rank + 1)
    else:
        factor_axes = taps
        spoiled_shape = (*lengths, channels)
        result_axes = tuple(range(1, rank + 2))

    bad = ~factor.is_finite()
    if backward:
        bad = _in_groups(bad, g).any([rank + 2])
        bad = bad.transpose((*range(rank), rank + 1, rank)).reshape((*g.window, channels))
    else:
        summed_axis = rank if op is conv_op else 0
        bad = bad.any([summed_axis])

    def find_spoiled(_: Term, bad: Term) -> list[Term]:
        zeros = _meets_padding(b, g, backward).broadcast(grid, range(2 * rank))
        meetings = zeros & bad.broadcast(grid, (*factor_axes, 2 * rank))
        return [meetings.any(factor_axes)]

    none = b.constant(False, dtypes.bool_, spoiled_shape)
    if branches_cheaply(b, math.prod(grid)):
        (spoiled,) = unless_none(bad, [none], find_spoiled, bad)
    else:
        (spoiled,) = find_spoiled(none, bad)
    return b.select(spoiled.broadcast(result.shape, result_axes), math.nan, result)


def _product(form: _Form) -> TracedOp:
    """Declares an op by its form, which gets operands that are not empty and the dtype that its sums should give."""

    def expand(b: Builder, first: Term, second: Term, geometry: Geometry) -> Term:
        result = b.result
        if not (first.size and second.size and result.size):
            return b.constant(0, result.dtype, result.shape)
        if b.reproducible and result.dtype.kind in "fc":
            return _exactly(op, first, second, geometry).reshape(result.shape)
        fed, given = product_dtypes(b, result.dtype, result.dtype)
        terms = second.size // second.shape[-1]
        if _by_patches(b):
            given = result_of_library(b, given)
        elif op is not conv_input_gradient_op and terms > _MOST_TERMS:
            fed = given = dtypes.float64
        sums = form(convert(first, fed), convert(second, fed), geometry, result.shape, given)
        unpadded = first if op is conv_input_gradient_op else second
        return _with_padding_multiplied(convert(sums, result.dtype), op, unpadded, geometry, fed)

    op = TracedOp(form.__name__.removesuffix("_op"), expand=expand)
    return op


def _exactly(op: TracedOp, first: Term, second: Term, g: Geometry) -> Term:
    """The correctly rounded result, whose last two axes are the groups and the channels in each."""
    rank = len(g.window)
    # The axes of the windows are (batch, *positions, *taps, group, channel in the group).
    taps_and_channel = (*range(rank + 1, 2 * rank + 1), 2 * rank + 2)
    if op is conv_input_gradient_op:
        x = _spread(second, g)
        other = _flipped(first, rank)
        stride = (1,) * rank
        contract = taps_and_channel, (*range(rank), rank + 2)
    else:
        x = _padded_input(first, g)
        other = second
        stride = g.stride
        leading = tuple(range(rank + 1))
        summed = taps_and_channel if op is conv_op else leading
        contract = summed, leading
    found = windows_dot(x, g.window, stride, g.dilation, _in_groups(other, g), contract, g.groups)
    return found.transpose((*range(1, rank + 2), 0, rank + 2))


@_product
def conv_op(x: Term, w: Term, g: Geometry, shape: Shape, dtype: DType) -> Term:
    if takes_depthwise(x.builder, x.dtype, g, w.shape):
        return native_convolution.convolve(_padded_input(x, g), w, g, shape)
    return _forward(x, w, g, dtype)


@_product
def conv_kernel_gradient_op(x: Term, y: Term, g: Geometry, shape: Shape, dtype: DType) -> Term:
    """The output is the window here, and the batch is what is summed over."""
    if _by_patches(x.builder):
        return patches.kernel_gradient(x, y, g, dtype)
    padding = _padding_in_reach(g)
    steps = {"window_strides": g.dilation, "rhs_dilation": g.stride}
    rank = len(g.window)
    inputs, outputs = shape[-2:]
    if x.builder.backend != "cpu":
        return _convolve(x, y, shape, dtype, padding, ("f*b", "i*o", "*bf"), 1, g.groups, **steps)
    if takes_dense(x.builder, x.dtype, g) or takes_depthwise(x.builder, x.dtype, g, shape):
        return native_convolution.kernel_gradient(_padded_input(x, g), y, g, shape)
    if g.groups == 1 and math.prod(shape[:-1]) <= outputs and math.prod(g.window) <= _MOST_PATCH_TAPS:
        return _kernel_gradient_of_few_channels(x, y, g, shape, dtype)
    spatial = range(1, rank + 1)
    x = _in_groups(x, g).transpose((rank + 2, *spatial, rank + 1, 0))
    x = x.reshape((inputs, *g.lengths, g.groups * y.shape[0]))
    y = y.transpose((*spatial, 0, rank + 1))
    found = _convolve(x, y, (inputs, *g.window, outputs), dtype, padding, _CHANNELS_LAST, g.groups, 1, **steps)
    return found.transpose((*spatial, 0, rank + 1))


def _kernel_gradient_of_few_channels(x: Term, y: Term, g: Geometry, shape: Shape, dtype: DType) -> Term:
    """For few input channels, as in a first layer: copying out every window moves less than reordering `y`."""
    b = x.builder
    rank = len(g.window)
    channels_first = x.transpose((rank + 1, *range(rank + 1)))
    x = _padded(channels_first, ((0, 0), (0, 0), *g.padding))
    rows = []
    for tap in itertools.product(*map(range, g.window)):
        starts = [n * gap for n, gap in zip(tap, g.dilation)]
        stops = [start + (out - 1) * step + 1 for start, out, step in zip(starts, g.output_lengths, g.stride)]
        channels, batch = x.shape[:2]
        met = x.slice((0, 0, *starts), (channels, batch, *stops), (1, 1, *g.stride))
        rows.append(met)
    size = math.prod(shape[:-1])
    positions = math.prod(y.shape[:-1])
    outputs = shape[-1]
    windows = b.concat(rows, 0).reshape((size, positions))
    y = y.reshape((positions, outputs))
    product = summed_products(windows, y, ((1,), (0,)), ((), ()), (size, outputs), dtype)
    return product.reshape(shape)


def _padded(x: Term, padding: Sequence[tuple[int, int]], interior: Shape = ()) -> Term:
    """A negative width cuts elements off."""
    b = x.builder
    if not interior:
        interior = (0,) * x.ndim
    low = tuple([max(before, 0) for before, _ in padding])
    high = tuple([max(after, 0) for _, after in padding])
    if any(low + high + interior):
        spread = [n + (n - 1) * gap for n, gap in zip(x.shape, interior)]
        shape = tuple([before + n + after for before, n, after in zip(low, spread, high)])
        zero = b.constant(0, x.dtype)
        x = b.emit(hlo.pad, [x, zero], shape, x.dtype, low=low, high=high, interior=interior)
    starts = tuple([max(-before, 0) for before, _ in padding])
    stops = tuple([n + min(after, 0) for n, (_, after) in zip(x.shape, padding)])
    return x.slice(starts, stops)


def _padded_input(x: Term, g: Geometry) -> Term:
    return _padded(x, ((0, 0), *g.padding, (0, 0)))


def _in_groups(x: Term, g: Geometry) -> Term:
    """Splits the last axis into the groups and the channels in each."""
    return x.reshape((*x.shape[:-1], g.groups, x.shape[-1] // g.groups))


def _flipped(w: Term, rank: int) -> Term:
    return w.builder.emit(hlo.reverse, [w], w.shape, w.dtype, axes=tuple(range(rank)))


def _padding_in_reach(g: Geometry) -> list[tuple[int, int]]:
    """The padding up to the end of the last window. It is negative where the windows stop short of the input's end."""
    padding = []
    for axis, (low, _) in enumerate(g.padding):
        last_start = (g.output_lengths[axis] - 1) * g.stride[axis]
        padding.append((low, last_start + g.reach[axis] - g.lengths[axis] - low))
    return padding


def _backward_padding(g: Geometry) -> list[tuple[int, int]]:
    """The padding around the outputs in the convolution that gives the input's gradient."""
    return [(reach - 1 - low, reach - 1 - high) for reach, (low, high) in zip(g.reach, _padding_in_reach(g))]


def _gaps_between_outputs(g: Geometry) -> Shape:
    return (0, *[step - 1 for step in g.stride], 0)


def _spread(y: Term, g: Geometry) -> Term:
    """`y` with zeros around and between the outputs, so that the input's gradient is an unstrided convolution."""
    return _padded(y, ((0, 0), *_backward_padding(g), (0, 0)), _gaps_between_outputs(g))


@_product
def conv_input_gradient_op(w: Term, y: Term, g: Geometry, shape: Shape, dtype: DType) -> Term:
    rank = len(g.window)
    if takes_depthwise(w.builder, w.dtype, g, w.shape):
        unstrided = g._replace(stride=(1,) * rank)
        return native_convolution.convolve(_spread(y, g), _flipped(w, rank), unstrided, shape)
    if _takes_phases(w.builder, g):
        return _input_gradient_by_phase(w, y, g, shape, dtype)
    if g.groups > 1:
        w = _in_groups(w, g).transpose((*range(rank), rank + 1, rank, rank + 2))
        w = w.reshape((*g.window, shape[-1], w.shape[-1]))
    labels = ("b*f", "*oi", "b*f")
    steps = {"lhs_dilation": g.stride, "rhs_dilation": g.dilation}
    w = _flipped(w, rank)
    if w.builder.backend == "cpu" or _by_patches(w.builder):
        w = w.transpose((*range(rank), rank + 1, rank))
        labels = _CHANNELS_LAST
    if _sums_patches(w.builder, w.dtype, g):
        y = _padded(y, [(0, 0)] * y.ndim, _gaps_between_outputs(g))
        backward = _unstrided(y, w, _backward_padding(g), g.groups)._replace(dilation=g.dilation)
        return _forward(y, w, backward, dtype)
    return _convolve(y, w, shape, dtype, _backward_padding(g), labels, g.groups, 1, **steps)


def _input_gradient_by_phase(w: Term, y: Term, g: Geometry, shape: Shape, dtype: DType) -> Term:
    """A strided convolution's transpose, without the products with inserted zeros.

    The padded input's position `block * stride + phase` meets only the taps `phase`, `phase + stride` and so on.
    So each phase is an unstrided convolution, and the phases with equally many taps are channels of a single one.
    """
    b = w.builder
    rank = len(g.window)
    batch, *_, input_channels = shape
    inputs, outputs = w.shape[-2:]
    per_group = outputs // g.groups
    most_taps = [math.ceil(n / step) for n, step in zip(g.window, g.stride)]
    lows = [low for low, _ in g.padding]
    input_ends = [low + n for low, n in zip(lows, g.lengths)]  # in the padded input
    blocks = [max(math.ceil(end / step), out) for end, step, out in zip(input_ends, g.stride, g.output_lengths)]

    # Each axis of the window is split into taps and phases.
    to_whole_strides = [(0, -n % step) for n, step in zip(g.window, g.stride)]
    w = _padded(w, [*to_whole_strides, (0, 0), (0, 0)])
    w = w.reshape((*_interleaved(most_taps, g.stride), inputs, g.groups, per_group))
    tap_axes = range(0, 2 * rank, 2)
    phase_axes = range(1, 2 * rank, 2)
    input_axis, group_axis, output_axis = range(2 * rank, 2 * rank + 3)
    w = w.transpose((*tap_axes, output_axis, group_axis, *phase_axes, input_axis))

    def phases_from(taps: Shape, starts: Shape, stops: Shape) -> Term:
        """Gives (batch, *blocks, group, *phases, input in group), for the phases chosen on the leading axes."""
        axis = len(taps)
        if axis < rank:
            step = g.stride[axis]
            most = most_taps[axis]
            split = g.window[axis] - (most - 1) * step  # the phases from here on have one tap fewer
            runs = [(most, 0, split)]
            if split < step:
                runs.append((most - 1, split, step))
            parts = [phases_from((*taps, n), (*starts, start), (*stops, stop)) for n, start, stop in runs]
            return b.concat(parts, rank + 2 + axis)
        phases = [stop - start for start, stop in zip(starts, stops)]
        channels = (g.groups, *phases, inputs)
        if 0 in taps:
            return b.constant(0, dtype, (batch, *blocks, *channels))
        corner = (0,) * (rank + 2) + (*starts, 0)
        part = w.slice(corner, (*taps, per_group, g.groups, *stops, inputs))
        part = _flipped(part.reshape((*taps, per_group, math.prod(channels))), rank)
        padding = [(n - 1, count - out) for n, count, out in zip(taps, blocks, g.output_lengths)]
        found = _forward(y, part, _unstrided(y, part, padding, g.groups), dtype)
        return found.reshape((batch, *blocks, *channels))

    by_phase = phases_from((), (), ())
    blocks_with_phases = _interleaved(range(1, rank + 1), range(rank + 2, 2 * rank + 2))
    padded = by_phase.transpose((0, *blocks_with_phases, rank + 1, 2 * rank + 2))
    padded_lengths = [count * step for count, step in zip(blocks, g.stride)]
    padded = padded.reshape((batch, *padded_lengths, input_channels))
    return padded.slice((0, *lows, 0), (batch, *input_ends, input_channels))


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [n for pair in zip(first, second) for n in pair]
