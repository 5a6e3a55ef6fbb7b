"""Reduces a float64 angle of any size by whole quarter turns. Changing a step changes the bits of reproducible mode."""

from __future__ import annotations

import functools
import itertools

from lowering import dtypes
from lowering.expand.elementary.floats import NAN, select, two_product, two_sum
from lowering.stablehlo.builder import Term

HALF_PI = 1.5707963267948966, 6.123233995736766e-17  # the nearest float64, and its rounding error


@functools.cache
def _two_over_pi() -> list[int]:
    """The 64-bit words of 2/pi, by Machin's formula. The first word is the one before the binary point."""
    one = 1 << 1400

    def atan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // ((2 * k + 1) * n ** (2 * k + 1))) for k in range(310))

    fraction = (2 * one << 64 * 19) // (16 * atan_of_inverse(5) - 4 * atan_of_inverse(239))
    return [fraction >> 64 * n & (2**64 - 1) for n in reversed(range(20))]


def _scaled(limb: Term, exponent: int) -> Term:
    """`limb * 2**exponent`, for a small integer of either sign. AVX2 cannot convert 64-bit integers, so the limb is
    added to the bits of a float whose last place is `2**exponent`."""
    offset = limb.builder.constant(1.5 * 2.0 ** (52 + exponent), dtypes.float64, limb.shape)
    return (offset.bitcast(dtypes.uint64) + limb).bitcast(dtypes.float64) - offset


def _words_after(skipped: Term) -> list[Term]:
    """The three 64-bit words of 2/pi that follow its first `skipped` bits. Each bit of `skipped` selects one shift."""
    words = [skipped.like(word) for word in _two_over_pi()]

    def shifted(step: int, count: int) -> list[Term]:
        bit = 64 * step
        return [select((skipped & bit).ne(0), words[n + step], words[n]) for n in range(count)]

    # The largest exponents skip 16 words and no more, so only the first four words can matter to them.
    words[:4] = shifted(16, count=4)
    for step in (8, 4, 2, 1):
        words = shifted(step, count=3 + step)
    aligned = []
    for word, following in itertools.pairwise(words):
        high = word << (skipped & 63)
        low = following >> (64 - (skipped & 63))
        aligned.append(high | low)
    return aligned


def _limbs_of_product(words: list[Term], integer: Term) -> list[Term]:
    """The low 192 bits of `words` times `integer`, as 32-bit limbs from the lowest up."""
    mask = 2**32 - 1
    factors = [half for word in reversed(words) for half in (word & mask, word >> 32)]
    limbs = []
    carry = integer.like(0)
    upper = integer.like(0)
    for factor in factors:
        lower = factor * (integer & mask)
        carry += (lower & mask) + upper
        limbs.append(carry & mask)
        carry = (carry >> 32) + (lower >> 32)
        upper = factor * (integer >> 32)
    return limbs


def quarter_turns(size: Term) -> tuple[Term, Term, Term]:
    """`size` as a whole number of quarter turns, modulo 4, and a rest in two parts.

    Only 192 bits of 2/pi matter, as Payne and Hanek saw: the earlier bits give whole turns.
    """
    bits = size.bitcast(dtypes.uint64)
    skipped = (bits >> 52) - 1013
    integer = (bits & (2**52 - 1)) | 2**52
    words = _words_after(skipped)
    limbs = _limbs_of_product(words, integer)
    turns = (limbs[5] + 2**29) >> 30
    head = _scaled(limbs[5] - (turns << 30), -30)
    tail = size.like(0)
    for n in range(1, 5):
        head, lost = two_sum(head, _scaled(limbs[5 - n], -30 - 32 * n))
        tail += lost
    angle, lost = two_product(head, head.like(HALF_PI[0]))
    small = size < 0.75
    tail = select(small, 0, lost + (tail * HALF_PI[0] + head * HALF_PI[1]))
    return select(small, 0, turns), select(size.is_finite(), select(small, size, angle), NAN), tail
