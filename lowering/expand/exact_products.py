"""Matrix products and convolutions in which each entry is the exact sum of the exact products, rounded once."""

from __future__ import annotations

import math

from lowering import dtypes
from lowering.dtypes import DType, Shape, float64, int32
from lowering.expand.conversion import convert
from lowering.expand.cumulative import true_positions
from lowering.expand.digits import exact_products, exact_sum
from lowering.expand.exact_kernels import Strided, kernel_dots, kernel_product, kernels_take, strides_of, takes_dots
from lowering.expand.indexing import gather, read_window, scatter
from lowering.expand.reduction import free_axes
from lowering.ir.type_rules import AxesOfEach
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

_WORTH_A_BOUND = 2**18  # products; fewer go by digits, which compiles faster
_WORTH_ONE_BY_ONE = 64  # entries of the result for each entry that the bound leaves undecided
_TERMS_OF_A_ROUND = 2**22
_ROUNDING = 1.01 * 2.0**-53  # of one addition, with room for the errors of the bound itself


def exact_dot(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, dtype: DType) -> Term:
    b = x.builder
    if x.dtype.kind == "c":
        return _complex_dot(x, y, contract, batch, dtype)
    product = _Product(x.shape, y.shape, contract, batch)
    if kernels_take(b, x.dtype, dtype):
        if takes_dots(x, y, contract, batch):
            return kernel_dots(x, y, product.shape, dtype)
        return kernel_product(Strided.of(x), Strided.of(y), contract, batch, product.shape, dtype)
    bounded = product.size * product.length >= _WORTH_A_BOUND and _WORTH_ONE_BY_ONE <= product.size < 2**31
    with b.in_any_order():
        if bounded and float64 not in (x.dtype, dtype):
            return product.by_bound(x, y, dtype)
        return exact_products(product.plain, x, y, product.length, dtype)


def _complex_dot(x: Term, y: Term, contract: AxesOfEach, batch: AxesOfEach, dtype: DType) -> Term:
    """Each part of the result is a real product that also sums over a new last axis, of the two parts."""
    with_parts = (*contract[0], x.ndim), (*contract[1], y.ndim)
    for_real = _stacked(y.real, -y.imag)
    for_imag = _stacked(y.imag, y.real)
    real = exact_dot(_stacked(x.real, x.imag), for_real, with_parts, batch, dtype.component)
    imag = exact_dot(_stacked(x.real, x.imag), for_imag, with_parts, batch, dtype.component)
    return x.builder.complex(real, imag)


def _stacked(*parts: Term) -> Term:
    """Stacks on a new last axis."""
    columns = [x.reshape((*x.shape, 1)) for x in parts]
    return parts[0].builder.concat(columns, parts[0].ndim)


class _Product:
    def __init__(self, left: Shape, right: Shape, contract: AxesOfEach, batch: AxesOfEach) -> None:
        self.contract = contract
        self.batch = batch
        self.length = math.prod([left[axis] for axis in contract[0]])
        # For each operand, maps the axes that are not summed, in ascending order, to their axes in the result.
        self.places: list[dict[int, int]] = []
        shape = [left[axis] for axis in batch[0]]
        for lengths, summed, paired in zip((left, right), contract, batch):
            places = {axis: place for place, axis in enumerate(paired)}
            for axis in free_axes(len(lengths), summed, paired):
                places[axis] = len(shape)
                shape.append(lengths[axis])
            self.places.append(dict(sorted(places.items())))
        self.shape = tuple(shape)
        self.size = math.prod(shape)

    def plain(self, x: Term, y: Term) -> Term:
        params = {"contract": self.contract, "batch": self.batch, "full_precision": True}
        return x.builder.emit(hlo.dot_general, [x, y], self.shape, x.dtype, **params)

    def by_bound(self, x: Term, y: Term, dtype: DType) -> Term:
        """Computes in float64, and then exactly only where a bound on the error leaves the rounding undecided.

        float64 holds each product. In any order, their sum is near enough to decide most entries.
        """
        b = x.builder
        wide = [convert(x, float64), convert(y, float64)]
        near = self.plain(*wide).plus_zero()
        error = self._error_bound(near, wide)
        is_finite = near.is_finite()
        lowest = convert(near - error, dtype).to_bits()
        highest = convert(near + error, dtype).to_bits()
        undecided = is_finite & lowest.ne(highest)
        count = undecided.to(int32).sum(range(near.ndim))
        operands = [x, y, convert(near, dtype), undecided, count]
        has_any = (count > 0).to(int32)
        has_many = (count > self.size // _WORTH_ONE_BY_ONE).to(int32)
        (result,) = b.case(
            has_any + has_many,
            operands,
            lambda x, y, result, *_: [result],
            lambda *terms: [self._one_by_one(*terms)],
            lambda x, y, *_: [exact_products(self.plain, x, y, self.length, dtype)],
        )
        return result

    def _error_bound(self, near: Term, operands: list[Term]) -> Term:
        """By the Cauchy-Schwarz inequality, the operands' norms bound the sum of the products' magnitudes."""
        error = near.like((self.length + 4) * _ROUNDING)
        for z, summed, places in zip(operands, self.contract, self.places):
            norm = z.builder.map(hlo.sqrt, (z * z).sum(summed))
            axes = list(places.values())
            order = sorted(range(len(axes)), key=axes.__getitem__)
            error *= norm.transpose(order).broadcast(self.shape, sorted(axes))
        return error

    def _one_by_one(self, x: Term, y: Term, result: Term, undecided: Term, count: Term) -> Term:
        """Computes the `undecided` entries of `result` exactly, in rounds of `rows` entries."""
        b = x.builder
        rows = max(min(_TERMS_OF_A_ROUND // self.length, self.size // (8 * _WORTH_ONE_BY_ONE)), 1)

        def step(done: Term, count: Term, positions: Term, x: Term, y: Term, result: Term) -> list[Term]:
            flat = read_window(positions, [done], (0,), (rows,))
            layout = zip(strides_of(self.shape), self.shape)
            index = [b.map(hlo.remainder, flat / stride, flat.like(n)) for stride, n in layout]
            left = convert(self._row(x, 0, index), float64)
            right = convert(self._row(y, 1, index), float64)
            axes = range(1, left.ndim)
            totals = exact_sum(lambda z: z.sum(axes), [left * right], self.length, dtype=result.dtype)
            is_past_the_last = flat < 0
            nowhere = ~b.iota((rows,), int32, 0)
            index[0] = b.select(is_past_the_last, nowhere, index[0])
            every_axis = tuple(range(len(index)))
            result = scatter(result, totals, _stacked(*index), every_axis, 0, None, unique=True)
            return [done + rows, count, positions, x, y, result]

        positions = true_positions(undecided.reshape((self.size,)), dtypes.int32)
        state = [count.like(0), count, positions, x, y, result]
        return b.loop(state, lambda done, count, *_: done < count, step)[-1]

    def _row(self, x: Term, side: int, index: list[Term]) -> Term:
        """For each entry of the result in `index`, the factors that this operand contributes."""
        places = self.places[side]
        summed = self.contract[side]
        if places:
            positions = _stacked(*[index[place] for place in places.values()])
            x = gather(x, positions, tuple(places), 0)
        else:
            x = x.broadcast((*index[0].shape, *x.shape))
        in_contract_order = [1 + sorted(summed).index(axis) for axis in summed]
        return x.transpose((0, *in_contract_order))


def windows_dot(x: Term, window: Shape, stride: Shape, gaps: Shape, y: Term, contract: AxesOfEach, groups: int) -> Term:
    """The product of `y` and the windows of `x`, which is padded and has its channels last.

    The windows are (batch, *positions, *taps, group, channel in the group). `y` has its groups next to last too.
    """
    b = x.builder
    rank = len(window)
    samples, *lengths, channels = x.shape
    reaches = [(taps - 1) * gap + 1 for taps, gap in zip(window, gaps)]
    positions = [(n - reach) // step + 1 for n, reach, step in zip(lengths, reaches, stride)]
    grid = (*positions, *window)
    shape = (samples, *grid, groups, channels // groups)
    batch = ((2 * rank + 1,), (y.ndim - 2,))
    if kernels_take(b, x.dtype):
        between_samples, *between_pixels, _ = strides_of(x.shape)
        between_positions = [n * step for n, step in zip(between_pixels, stride)]
        between_taps = [n * gap for n, gap in zip(between_pixels, gaps)]
        strides = (between_samples, *between_positions, *between_taps, channels // groups, 1)
        result = _Product(shape, y.shape, contract, batch).shape
        return kernel_product(Strided(x, shape, strides), Strided.of(y), contract, batch, result, x.dtype)
    index = []
    for axis in range(rank):
        start = b.iota(grid, int32, axis) * stride[axis]
        offset = b.iota(grid, int32, rank + axis) * gaps[axis]
        index.append(start + offset)
    windows = gather(x, _stacked(*index), tuple(range(1, rank + 1)), 0)
    windows = windows.transpose((2 * rank, *range(2 * rank), 2 * rank + 1)).reshape(shape)
    return exact_dot(windows, y, contract, batch, x.dtype)
