"""Integer polynomials in named variables, with floor division by constants. They describe lengths that vary.

Each has one canonical form, so two that were built by different arithmetic, such as `(n - 1) + 1` and `n`, are equal.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

Interval = tuple[int, int]  # includes both ends


_Number = TypeVar("_Number")  # an integer, a NumPy array or a tensor


class Quotient(NamedTuple):
    """`dividend // divisor`, where the division cannot be carried out term by term."""

    dividend: Polynomial
    divisor: int

    def __str__(self) -> str:
        return f"(({self.dividend}) // {self.divisor})"


Factor = str | Quotient  # a string is a variable
Monomial = tuple[Factor, ...]  # sorted by text; a power repeats its factor


def _order_of(term: tuple[Monomial, int]) -> tuple[int, list[str]]:
    """Higher degrees come first. Multiplying by a monomial keeps this order, which long division relies on."""
    monomial, _ = term
    return -len(monomial), [str(factor) for factor in monomial]


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: tuple[tuple[Monomial, int], ...]  # each monomial once, with a coefficient that is not zero

    @staticmethod
    def of(terms: Iterable[tuple[Iterable[Factor], int]]) -> Polynomial:
        coefficients: Counter[Monomial] = Counter()
        for factors, coefficient in terms:
            coefficients[tuple(sorted(factors, key=str))] += coefficient
        nonzero = [(monomial, coefficient) for monomial, coefficient in coefficients.items() if coefficient]
        return Polynomial(tuple(sorted(nonzero, key=_order_of)))

    @staticmethod
    def constant(number: int) -> Polynomial:
        return Polynomial((((), number),) if number else ())

    @staticmethod
    def variable(name: str) -> Polynomial:
        return Polynomial((((name,), 1),))

    @functools.cached_property
    def variables(self) -> frozenset[str]:
        names: set[str] = set()
        for monomial, _ in self.terms:
            for factor in monomial:
                names.update([factor] if isinstance(factor, str) else factor.dividend.variables)
        return frozenset(names)

    @property
    def number(self) -> int | None:
        """Its value, if it is a constant."""
        return None if self.variables else sum(coefficient for _, coefficient in self.terms)

    @property
    def as_variable(self) -> str | None:
        """Its name, if it is one variable and nothing more."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None

    @property
    def content(self) -> int:
        """The greatest integer that divides every coefficient."""
        return math.gcd(*[coefficient for _, coefficient in self.terms])

    @property
    def is_increasing(self) -> bool:
        """Whether it is plainly made of sums and products of variables, so that `bounds` is exact for it."""
        return all(
            coefficient > 0 and all(isinstance(factor, str) for factor in monomial)
            for monomial, coefficient in self.terms
            if monomial
        )

    def __add__(self, other: Polynomial | int) -> Polynomial:
        return Polynomial.of([*self.terms, *_as_polynomial(other).terms])

    def __neg__(self) -> Polynomial:
        return self * -1

    def __sub__(self, other: Polynomial | int) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial | int) -> Polynomial:
        other_terms = _as_polynomial(other).terms
        return Polynomial.of([(left + right, a * b) for left, a in self.terms for right, b in other_terms])

    def __floordiv__(self, divisor: int) -> Polynomial:
        if divisor < 0:
            return -self // -divisor
        whole = Polynomial.of([(monomial, coefficient // divisor) for monomial, coefficient in self.terms])
        rest = self - whole * divisor
        return whole + rest._floored(divisor) if rest.variables else whole

    def _floored(self, divisor: int) -> Polynomial:
        """`self // divisor`, where every coefficient lies between 0 and the divisor."""
        varying = [(monomial, coefficient) for monomial, coefficient in self.terms if monomial]
        constant = dict(self.terms).get((), 0)
        common = math.gcd(divisor, *[coefficient for _, coefficient in varying])
        if common > 1:
            reduced = Polynomial.of([(monomial, coefficient // common) for monomial, coefficient in self.terms])
            return reduced // (divisor // common)
        match varying:
            case [((Quotient(dividend, inner),), 1)]:
                return (dividend + constant * inner) // (inner * divisor)
        return Polynomial((((Quotient(self, divisor),), 1),))

    def divided_exactly(self, divisor: Polynomial) -> Polynomial | None:
        """The polynomial that gives this one when it is multiplied by `divisor`, if there is one."""
        if not divisor.terms:
            return None
        leading_monomial, leading_coefficient = divisor.terms[0]
        quotient = Polynomial(())
        rest = self
        while rest.terms:
            monomial, coefficient = rest.terms[0]
            factors = Counter(monomial)
            factors.subtract(leading_monomial)
            if coefficient % leading_coefficient or min(factors.values(), default=0) < 0:
                return None
            step = Polynomial.of([(factors.elements(), coefficient // leading_coefficient)])
            quotient += step
            rest -= step * divisor
        return quotient

    def evaluate(self, values: Mapping[str, _Number]) -> _Number | int:
        total: Any = 0
        for monomial, coefficient in self.terms:
            product: Any = coefficient
            for factor in monomial:
                if isinstance(factor, str):
                    product = product * values[factor]
                else:
                    dividend: Any = factor.dividend.evaluate(values)
                    product = product * (dividend // factor.divisor)
            total = total + product
        return total

    def bounds(self, ranges: Mapping[str, Interval]) -> Interval:
        """An interval that holds every value. It may be wider than they need, where a variable appears twice."""
        least = most = 0
        for monomial, coefficient in self.terms:
            low = high = coefficient
            for factor in monomial:
                ends = [own * other for own in (low, high) for other in _bounds_of(factor, ranges)]
                low = min(ends)
                high = max(ends)
            least += low
            most += high
        return least, most

    def __str__(self) -> str:
        return self._text

    @functools.cached_property
    def _text(self) -> str:
        text = ""
        for monomial, coefficient in self.terms:
            factors = [str(factor) for factor in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ").strip() or "0"


def _as_polynomial(value: Polynomial | int) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.constant(value)


def _bounds_of(factor: Factor, ranges: Mapping[str, Interval]) -> Interval:
    if isinstance(factor, str):
        return ranges[factor]
    low, high = factor.dividend.bounds(ranges)
    return low // factor.divisor, high // factor.divisor


def product_of(factors: Iterable[Polynomial]) -> Polynomial:
    return functools.reduce(Polynomial.__mul__, factors, Polynomial.constant(1))
