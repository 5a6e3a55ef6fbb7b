"""Exact sums, rounded once. Floats are cut into integer digits at fixed binary places, and those add without error in
any order and on any number of devices. A loop takes the places that the operands use, from the lowest."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lowering import dtypes
from lowering.dtypes import DType, Shape, float64, int64
from lowering.expand.conversion import convert
from lowering.expand.elementary.floats import negated_where, select, times_power_of_two
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term

_NO_PLACE = 4096  # past those of any product
_WINDOW = 61  # bits


def _bit_length(x: Term) -> Term:
    """Of an integer from 1 to 2**53. A larger one may count one more."""
    return (x.to(float64).to_bits() >> 52) - 1022


def _as_integer(x: Term) -> tuple[Term, Term]:
    """`abs(x)` as an integer times a power of two. NaN and infinity count as 0."""
    bits = convert(x, float64).to_bits()
    field, fraction = (bits >> 52) & 0x7FF, bits & (2**52 - 1)
    return select(field.eq(0x7FF), 0, select(field > 0, fraction | 2**52, fraction)), field.maximum(1) - 1075


def _places(tensors: Sequence[Term], width: int) -> tuple[Term, Term]:
    """The lowest binary place that the tensors use, and how many digits from there hold each element."""
    lows, highs = [], []
    for x in tensors:
        (integer, exponent), axes = _as_integer(x), range(x.ndim)
        lowest = exponent + _bit_length(integer & -integer) - 1
        lows.append(select(integer.eq(0), _NO_PLACE, lowest).reduce(hlo.minimum, _NO_PLACE, axes))
        highs.append(select(integer.eq(0), -_NO_PLACE, exponent + 53).reduce(hlo.maximum, -_NO_PLACE, axes))
    low = functools.reduce(Term.minimum, lows)
    return low, (functools.reduce(Term.maximum, highs) - low + (width - 1)).maximum(0) / width


def _digit(x: Term, place: Term, width: int) -> Term:
    integer, exponent = _as_integer(x)
    shift = exponent - place.broadcast(x.shape)
    # XLA takes a negative count for a very large one, which gives 0.
    return negated_where(x.sign_bit(), ((integer << shift) | (integer >> -shift)) & (2**width - 1))


class _Window(NamedTuple):
    """The leading `bits` of the digits so far, in units of `2**exponent`. The last is set if any below it is."""

    bits: Term
    exponent: Term

    def topped(self, digit: Term, place: Term) -> _Window:
        """Digits take either sign, and all the lower ones make about half a unit of this one. So little cancels."""
        room = _WINDOW - _bit_length(abs(digit))
        exponent = place.broadcast(digit.shape) - room
        shift = (exponent - self.exponent).minimum(63)
        kept = self.bits >> shift
        bits = (digit << room) + (kept | (kept << shift).ne(self.bits).to(int64))
        return _Window(select(digit.eq(0), self.bits, bits), select(digit.eq(0), self.exponent, exponent))

    def rounded(self, dtype: DType) -> Term:
        info, size = dtypes.finfo(dtype), abs(self.bits)
        if_normal = _bit_length(size >> 10) + (9 - int(info.nmant))
        dropped = if_normal.maximum(int(info.minexp - info.nmant) - self.exponent).clamp(1, 63)
        nearest = (size + ((size.like(1) << (dropped - 1)) - 1) + ((size >> dropped) & 1)) >> dropped
        value = times_power_of_two(nearest.to(float64), (self.exponent + dropped).clamp(-1100, 1100))
        return convert(negated_where(self.bits < 0, value), dtype)


def _rounded_total(
    at: Callable[..., Term], operands: Sequence[Term], low: Term, count: Term, width: int, shape: Shape, dtype: DType
) -> Term:
    """The sum of `at(n, low, *operands) * 2**(low + n * width)` for each n below `count`."""
    b = low.builder

    def step(n: Term, count: Term, low: Term, carry: Term, bits: Term, exponent: Term, *operands: Term) -> list[Term]:
        total = carry + at(n, low, *operands)
        digit = (total << (64 - width)) >> (64 - width)
        window = _Window(bits, exponent).topped(digit, low + n * width)
        return [n + 1, count, low, (total - digit) >> width, *window, *operands]

    zeros = b.constant(0, int64, shape)
    state = [low.like(0), count, low, zeros, zeros, zeros.like(-_NO_PLACE), *operands]
    carry, bits, exponent = b.loop(state, lambda n, count, *_: n < count, step)[3:6]
    return _Window(bits, exponent).topped(carry, low + count * width).rounded(dtype)


def exact_sum(
    add: Callable[..., Term], terms: Sequence[Term], most: int, others: Sequence[Term] = (), dtype: DType | None = None
) -> Term:
    """`add(*terms, *others)`, which sums at most `most` elements of `terms` into each result, and takes integers."""
    b, dtype, width = terms[0].builder, dtype or terms[0].dtype, min(52, 62 - most.bit_length())
    if dtype.kind == "c":
        parts = [x.real for x in terms], [x.imag for x in terms]
        return b.complex(*[exact_sum(add, part, most, others) for part in parts])

    def at(n: Term, low: Term, *operands: Term) -> Term:
        return add(*[_digit(x, low + n * width, width) for x in operands[: len(terms)]], *operands[len(terms) :])

    # The two halves of an integer count the infinities of each sign. NaN counts as both.
    met = add(*[(~(x < math.inf)).to(int64) + ((~(x > -math.inf)).to(int64) << 32) for x in terms], *others)
    finite = _rounded_total(at, [*terms, *others], *_places(terms, width), width, met.shape, dtype)
    above, below = (met << 32).ne(0), (met >> 32).ne(0)
    return select(above, select(below, math.nan, finite.like(math.inf)), select(below, -math.inf, finite))


def exact_products(multiply: Callable[[Term, Term], Term], x: Term, y: Term, most: int, dtype: DType) -> Term:
    """`multiply(x, y)`, which sums at most `most` products into each result, and takes float64. The digits are so
    short that it multiplies them without error."""
    b, width = x.builder, (53 - most.bit_length()) // 2
    (x_low, x_count), (y_low, y_count) = _places([x], width), _places([y], width)
    special = multiply(*[convert(select(z.is_finite(), z.ne(0).to(z.dtype).copysign(z), z), float64) for z in (x, y)])

    def pair(i: Term, end: Term, total: Term, n: Term, x: Term, x_low: Term, y: Term, y_low: Term) -> list[Term]:
        digits = _digit(x, x_low + i * width, width), _digit(y, y_low + (n - i) * width, width)
        return [i + 1, end, total + multiply(*[z.to(float64) for z in digits]).to(int64), n, x, x_low, y, y_low]

    def at(n: Term, _: Term, x_count: Term, y_count: Term, *operands: Term) -> Term:
        state = [(n + 1 - y_count).maximum(0), x_count.minimum(n + 1), b.constant(0, int64, special.shape), n]
        return b.loop([*state, *operands], lambda i, end, *_: i < end, pair)[2]

    operands, count = [x_count, y_count, x, x_low, y, y_low], (x_count + y_count - 1).maximum(0)
    finite = _rounded_total(at, operands, x_low + y_low, count, width, special.shape, dtype)
    return select(special.is_finite(), finite, convert(special, dtype))
