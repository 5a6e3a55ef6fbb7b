"""Exact sums, rounded once.

Floats are cut into integer digits at fixed binary places. Digits add without error, in any order and on any number of
devices. A loop visits the places that the operands use, from the lowest up.
"""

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

_NO_PLACE = 4096  # past the binary places of any product of floats
_WINDOW = 61  # bits

# The layout of a float64.
_FRACTION_BITS = 52
_PRECISION = 53
_EXPONENT_BIAS = 1023
_NON_FINITE_FIELD = 0x7FF

_COUNT_BITS = 32  # of each of the two counts that share an int64


def _bit_length(x: Term) -> Term:
    """The bit length of an integer from 1 to 2**53. For a larger integer, it may be one too many."""
    exponent_field = x.to(float64).to_bits() >> _FRACTION_BITS
    return exponent_field - (_EXPONENT_BIAS - 1)


def _as_integer(x: Term) -> tuple[Term, Term]:
    """`abs(x)` as an integer, and the exponent of the power of two that multiplies it. NaN and infinity count as 0."""
    bits = convert(x, float64).to_bits()
    field = (bits >> _FRACTION_BITS) & _NON_FINITE_FIELD
    fraction = bits & (2**_FRACTION_BITS - 1)
    is_non_finite = field.eq(_NON_FINITE_FIELD)
    is_normal = field > 0
    significand = select(is_normal, fraction | 2**_FRACTION_BITS, fraction)
    integer = select(is_non_finite, 0, significand)
    exponent = field.maximum(1) - (_EXPONENT_BIAS + _FRACTION_BITS)
    return integer, exponent


def _places(tensors: Sequence[Term], width: int) -> tuple[Term, Term]:
    """The lowest binary place that the tensors use, and how many digits from there on hold every element."""
    lows = []
    highs = []
    for x in tensors:
        integer, exponent = _as_integer(x)
        axes = range(x.ndim)
        lowest_set_bit = integer & -integer
        lowest = exponent + _bit_length(lowest_set_bit) - 1
        lowest = select(integer.eq(0), _NO_PLACE, lowest)
        lows.append(lowest.reduce(hlo.minimum, _NO_PLACE, axes))
        highest = select(integer.eq(0), -_NO_PLACE, exponent + _PRECISION)
        highs.append(highest.reduce(hlo.maximum, -_NO_PLACE, axes))
    low = functools.reduce(Term.minimum, lows)
    span = functools.reduce(Term.maximum, highs) - low
    count = (span + (width - 1)).maximum(0) / width  # rounded up
    return low, count


def _digit(x: Term, place: Term, width: int) -> Term:
    """The `width` bits of `x` from the binary `place` up, with the sign of `x`."""
    integer, exponent = _as_integer(x)
    shift = exponent - place.broadcast(x.shape)
    is_negative = x.sign_bit()
    # XLA takes a negative count for a very large one, which gives 0. So only one of these shifts contributes.
    aligned = (integer << shift) | (integer >> -shift)
    return negated_where(is_negative, aligned & (2**width - 1))


class _Window(NamedTuple):
    """The leading `bits` of the digits so far, in units of `2**exponent`.

    The lowest bit is sticky: it is set if any bit below the window is.
    """

    bits: Term
    exponent: Term

    def topped(self, digit: Term, place: Term) -> _Window:
        """The window after `digit` is added at `place`, above all the digits so far.

        Digits take either sign, and all the lower digits make about half a unit of this one. So little cancels.
        """
        room = _WINDOW - _bit_length(abs(digit))
        exponent = place.broadcast(digit.shape) - room
        shift = (exponent - self.exponent).minimum(63)
        kept = self.bits >> shift
        leading = digit << room
        sticky = (kept << shift).ne(self.bits).to(int64)
        bits = leading + (kept | sticky)
        return _Window(
            bits=select(digit.eq(0), self.bits, bits),
            exponent=select(digit.eq(0), self.exponent, exponent),
        )

    def rounded(self, dtype: DType) -> Term:
        """The window's value, rounded to nearest even."""
        info = dtypes.finfo(dtype)
        size = abs(self.bits)
        # How many low bits do not fit. The shift by 10 brings `size` into the range where `_bit_length` is exact.
        precision = int(info.nmant) + 1
        if_normal = _bit_length(size >> 10) + (10 - precision)
        if_subnormal = int(info.minexp - info.nmant) - self.exponent
        dropped = if_normal.maximum(if_subnormal).clamp(1, 63)
        just_under_half = (size.like(1) << (dropped - 1)) - 1
        biased = size + just_under_half
        is_odd = (size >> dropped) & 1
        nearest = (biased + is_odd) >> dropped
        value = times_power_of_two(nearest.to(float64), (self.exponent + dropped).clamp(-1100, 1100))
        return convert(negated_where(self.bits < 0, value), dtype)


def _rounded_total(
    at: Callable[..., Term], operands: Sequence[Term], low: Term, count: Term, width: int, shape: Shape, dtype: DType
) -> Term:
    """The sum of `at(n, low, *operands) * 2**(low + n * width)` for each n below `count`."""
    b = low.builder

    def step(n: Term, count: Term, low: Term, carry: Term, bits: Term, exponent: Term, *operands: Term) -> list[Term]:
        total = carry + at(n, low, *operands)
        digit = (total << (64 - width)) >> (64 - width)  # the low `width` bits, as a signed number
        window = _Window(bits, exponent).topped(digit, low + n * width)
        following = n + 1
        carry = (total - digit) >> width
        return [following, count, low, carry, *window, *operands]

    zeros = b.constant(0, int64, shape)
    empty = _Window(bits=zeros, exponent=zeros.like(-_NO_PLACE))
    state = [low.like(0), count, low, zeros, *empty, *operands]
    _, _, _, carry, bits, exponent, *_ = b.loop(state, lambda n, count, *_: n < count, step)
    return _Window(bits, exponent).topped(carry, low + count * width).rounded(dtype)


def _infinity_counts(x: Term) -> Term:
    """Two counts in each int64, so that one sum adds both. NaN counts as both infinities.

    The low half counts the positive infinities, and the high half counts the negative ones.
    """
    positive = (~(x < math.inf)).to(int64)
    negative = (~(x > -math.inf)).to(int64)
    return positive + (negative << _COUNT_BITS)


def _with_infinities(finite: Term, counts: Term) -> Term:
    """Overrides the sum `finite` where `counts`, a sum of `_infinity_counts`, shows a term that was not finite."""
    has_positive = (counts << _COUNT_BITS).ne(0)
    has_negative = (counts >> _COUNT_BITS).ne(0)
    with_positive = select(has_negative, math.nan, finite.like(math.inf))
    without_positive = select(has_negative, -math.inf, finite)
    return select(has_positive, with_positive, without_positive)


def exact_sum(
    add: Callable[..., Term], terms: Sequence[Term], most: int, others: Sequence[Term] = (), dtype: DType | None = None
) -> Term:
    """Computes `add(*terms, *others)` exactly, and rounds it once.

    `add` must take integers, and sum at most `most` elements of `terms` into each result.
    """
    if dtype is None:
        dtype = terms[0].dtype
    if dtype.kind == "c":
        reals = [x.real for x in terms]
        imags = [x.imag for x in terms]
        return terms[0].builder.complex(exact_sum(add, reals, most, others), exact_sum(add, imags, most, others))
    width = min(52, 62 - most.bit_length())  # so that a sum of digits fits int64

    def at(n: Term, low: Term, *operands: Term) -> Term:
        digits = [_digit(x, low + n * width, width) for x in operands[: len(terms)]]
        return add(*digits, *operands[len(terms) :])

    infinities = add(*map(_infinity_counts, terms), *others)
    low, count = _places(terms, width)
    finite = _rounded_total(at, [*terms, *others], low, count, width, infinities.shape, dtype)
    return _with_infinities(finite, infinities)


def _sign_if_finite(x: Term) -> Term:
    """-1, 0 or 1 in float64 for each finite element. NaN and the infinities stay."""
    is_finite = x.is_finite()
    sign = x.ne(0).to(x.dtype).copysign(x)
    return convert(select(is_finite, sign, x), float64)


def exact_products(multiply: Callable[[Term, Term], Term], x: Term, y: Term, most: int, dtype: DType) -> Term:
    """Computes `multiply(x, y)` exactly, and rounds it once.

    `multiply` must take float64, and sum at most `most` products into each result. The digits are so short that it
    multiplies them without error.
    """
    b = x.builder
    width = (53 - most.bit_length()) // 2
    x_low, x_count = _places([x], width)
    y_low, y_count = _places([y], width)
    special = multiply(_sign_if_finite(x), _sign_if_finite(y))  # it is the result wherever it is not finite

    def pair(i: Term, end: Term, total: Term, n: Term, x: Term, x_low: Term, y: Term, y_low: Term) -> list[Term]:
        """Adds the product of digit `i` of `x` and digit `n - i` of `y`."""
        x_digit = _digit(x, x_low + i * width, width)
        y_digit = _digit(y, y_low + (n - i) * width, width)
        following = i + 1
        product = multiply(x_digit.to(float64), y_digit.to(float64))
        return [following, end, total + product.to(int64), n, x, x_low, y, y_low]

    def at(n: Term, _: Term, x_count: Term, y_count: Term, *operands: Term) -> Term:
        first = (n + 1 - y_count).maximum(0)
        end = x_count.minimum(n + 1)
        state = [first, end, b.constant(0, int64, special.shape), n, *operands]
        _, _, total, *_rest = b.loop(state, lambda i, end, *_: i < end, pair)
        return total

    operands = [x_count, y_count, x, x_low, y, y_low]
    count = (x_count + y_count - 1).maximum(0)
    finite = _rounded_total(at, operands, x_low + y_low, count, width, special.shape, dtype)
    return select(special.is_finite(), finite, convert(special, dtype))
