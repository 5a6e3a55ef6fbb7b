"""`Length`: what `x.shape` holds for an axis that varies, while `jit` traces a function for a whole bucket of sizes.

A length does an integer's arithmetic symbolically, so type rules, derivatives and users' code run on it unchanged. It
never gives its number away. A comparison that the bucket does not decide becomes a guard of the trace, and anything
else that needs the number raises `NeedsExactSize`, after which `jit` traces the function for the exact sizes.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FrameType
from typing import TYPE_CHECKING, NoReturn, TypeGuard, TypeVar

import numpy as np

from lowering.dtypes import SCALAR_TYPES
from lowering.ir.source import Source
from xtensor._base.polynomials import Interval, Polynomial
from xtensor._base.regions import Condition, Guard, Region, Sizes
from xtensor._base.source import is_library_file, user_source
from xtensor._core.state import local
from xtensor._core.tensor import Tensor, wrap
from xtensor._core.values import Constant
from xtensor.errors import ConcretizationError

_Function = TypeVar("_Function", bound=Callable[..., object])
_PLACEHOLDER = re.compile("⟨[^⟩]*⟩")
_code_for_any_lengths: set[CodeType] = set()


class NeedsExactSize(ConcretizationError):
    """One program cannot serve a whole bucket. `cause` is a clause that says why, and `source` is the line."""

    def __init__(self, cause: str, source: Source | None = None) -> None:
        super().__init__(
            f"[jit] Here {cause}. A length that varies has no single value. "
            "Return it as a result of the function that has it, or leave its axis out of varying=."
        )
        self.cause = cause
        self.source = source or local.state.source or user_source()


class Lengths(Region):
    """The lengths of one trace. Until it is closed, a comparison may add a guard, by its outcome for the `example`."""

    def __init__(self, ranges: Mapping[str, Interval], example: Sizes) -> None:
        super().__init__(ranges)
        self.example: Sizes | None = example
        self.obstacle: NeedsExactSize | None = None  # kept, since the function may catch the error and go on
        self.made: dict[Polynomial, Length] = {}
        self._users: list[None] = []  # one item for each trace that is under way; threads may add and remove them

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """A length is valid only inside this block, so that one which a function has stored away is caught."""
        self._users.append(None)
        try:
            yield
        finally:
            self._users.pop()

    def require_use(self) -> None:
        if not self._users:
            raise NeedsExactSize("a length is used after the trace that it belongs to")

    def close(self) -> None:
        self.example = None

    def length(self, polynomial: Polynomial) -> int:
        """Each polynomial has one `Length`, so that `is` compares them. One with a single value is a plain integer."""
        self.require_use()
        if (found := self.made.get(polynomial)) is not None:
            return found
        low, high = polynomial.bounds(self.ranges)
        return low if low == high else self.made.setdefault(polynomial, Length(self, polynomial))

    def placeholders(self) -> dict[str, Polynomial]:
        return {placeholder_of(polynomial): polynomial for polynomial in list(self.made)}

    def decide(self, condition: Condition) -> bool:
        self.require_use()
        outcome = self.outcome_of(condition)
        if outcome is not None:
            return outcome
        if self.example is None:
            self.refuse(f"a comparison needs the value of {condition.polynomial}")
        outcome = bool(condition.holds(self.example))
        self.guards.append(Guard(condition, outcome, local.state.source or user_source()))
        return outcome

    def refuse(self, cause: str) -> NoReturn:
        error = NeedsExactSize(cause)
        if self.example is not None and self.obstacle is None:
            self.obstacle = NeedsExactSize(cause)  # another one, since a raised error holds every frame
        raise error


def for_any_lengths(function: _Function) -> _Function:
    """Marks a function that stays right if it takes two lengths for different when they happen to be equal.

    Such a function compares lengths only to skip work, to broadcast, or to raise an error. Inside it, `==` is true only
    for lengths that are always equal, and adds no guard. So a batch of 1 needs no program of its own.
    """
    pending = [function.__code__]
    while pending:
        code = pending.pop()
        _code_for_any_lengths.add(code)
        pending += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return function


def _is_users(frame: FrameType) -> bool:
    """Whether a user's code asks, perhaps through a dataclass's hash. Our tables of types are weak dictionaries."""
    while frame.f_back and frame.f_code.co_name == "__hash__":
        frame = frame.f_back
    return not is_library_file(frame.f_code.co_filename) and frame.f_globals.get("__name__") != "weakref"


def _needing_the_number(who: str) -> Callable[..., NoReturn]:
    def refuse(length: Length, *args: object, **kwargs: object) -> NoReturn:
        length.lengths.refuse(f"{who} needs the length {length.polynomial} as a number")

    return refuse


def _arithmetic(
    of_integers: Callable[[Lengths, Polynomial, Polynomial], Polynomial] | None,
    of_floats: Callable[[object, object], Tensor],
    reflected: bool = False,
) -> Callable[[Length, object], int | Tensor]:
    """An operator. Where Python would give a float, it gives a tensor that acts as a Python float does."""

    def method(length: Length, other: object) -> int | Tensor:
        if isinstance(other, np.ndarray | np.generic):  # the result would have a dtype
            _needing_the_number("NumPy")(length)
        if not isinstance(other, int | float | complex):
            return NotImplemented
        left, right = (other, length) if reflected else (length, other)
        if of_floats in (operator.truediv, operator.floordiv, operator.mod) and right == 0:
            raise ZeroDivisionError("division by zero")
        if of_integers is None or not isinstance(left, int) or not isinstance(right, int):
            return of_floats(_as_scalar(left), _as_scalar(right))
        lengths = length.lengths
        return lengths.length(of_integers(lengths, polynomial_of(left), polynomial_of(right)))

    return method


def _as_scalar(number: object) -> object:
    return wrap(Constant(SCALAR_TYPES["i"], number)) if varies(number) else number


def _sum(lengths: Lengths, left: Polynomial, right: Polynomial) -> Polynomial:
    return left + right


def _difference(lengths: Lengths, left: Polynomial, right: Polynomial) -> Polynomial:
    return left - right


def _product(lengths: Lengths, left: Polynomial, right: Polynomial) -> Polynomial:
    return left * right


def _quotient(lengths: Lengths, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    if divisor.number is not None:
        return polynomial_of(lengths.length(dividend // divisor.number))
    if (exact := dividend.divided_exactly(divisor)) is not None:
        return exact
    # The other case that is common, as in `-1 % n`, has a quotient of -1 or 0.
    if lengths.decide(Condition(divisor - dividend, is_equality=False)):
        for quotient in (0, -1):
            if lengths.decide(Condition(dividend - divisor * quotient + 1, is_equality=False)):
                return Polynomial.constant(quotient)
    elif not lengths.decide(Condition(dividend - divisor, is_equality=False)):
        return Polynomial.constant(1)
    lengths.refuse(f"{dividend} is divided by the length {divisor}")


def _remainder(lengths: Lengths, dividend: Polynomial, divisor: Polynomial) -> Polynomial:
    return dividend - divisor * _quotient(lengths, dividend, divisor)


if TYPE_CHECKING:
    _Integer = int  # so that a length may stand wherever the library's annotations ask for an integer
else:
    _Integer = object


class Length(_Integer):
    """The length of an axis that varies, or an integer computed from such lengths."""

    __slots__ = ("lengths", "polynomial")
    __array_priority__ = 100

    lengths: Lengths
    polynomial: Polynomial

    def __new__(cls, lengths: Lengths, polynomial: Polynomial) -> Length:
        length = object.__new__(cls)
        length.lengths = lengths
        length.polynomial = polynomial
        return length

    if not TYPE_CHECKING:
        # `isinstance(n, int)` is true, as in the plain call. C code sees the real class, and asks for `__index__`.
        __class__ = property(lambda self: int)
        real = numerator = property(lambda self: self)
        imag = 0
        denominator = 1

        __add__ = __radd__ = _arithmetic(_sum, operator.add)
        __sub__ = _arithmetic(_difference, operator.sub)
        __rsub__ = _arithmetic(_difference, operator.sub, reflected=True)
        __mul__ = __rmul__ = _arithmetic(_product, operator.mul)
        __truediv__ = _arithmetic(None, operator.truediv)
        __rtruediv__ = _arithmetic(None, operator.truediv, reflected=True)
        __floordiv__ = _arithmetic(_quotient, operator.floordiv)
        __rfloordiv__ = _arithmetic(_quotient, operator.floordiv, reflected=True)
        __mod__ = _arithmetic(_remainder, operator.mod)
        __rmod__ = _arithmetic(_remainder, operator.mod, reflected=True)

        __index__ = __int__ = __float__ = __complex__ = __reduce_ex__ = _needing_the_number("Python")
        __array__ = _needing_the_number("NumPy")
        __rpow__ = _needing_the_number("a power")
        __pos__ = __floor__ = __ceil__ = __trunc__ = __copy__ = __deepcopy__ = lambda self, *_: self

        def __pow__(self, exponent: object) -> int:
            if type(exponent) is Tensor:
                return NotImplemented
            if type(exponent) is not int or exponent < 0:  # a device's power may differ from Python's in its last bit
                _needing_the_number("a power")(self)
            return functools.reduce(operator.mul, [self] * exponent, 1)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __neg__(self) -> int:
        return self * -1

    def __abs__(self) -> int:
        return self if self >= 0 else -self

    def bit_length(self) -> int:
        bits = 0
        while abs(self) >= 1 << bits:
            bits += 1
        return bits

    def _excess_over(self, other: object) -> Polynomial | None:
        """A polynomial with the sign of `self - other`. None if `other` is not a real number."""
        if isinstance(other, int | np.integer):
            return self.polynomial - polynomial_of(other)
        if not isinstance(other, float | np.floating) or math.isnan(other):
            return None
        if math.isinf(other):
            return Polynomial.constant(-1 if other > 0 else 1)
        return self.polynomial * 2 - (math.floor(other) + math.ceil(other))

    def _is_equal(self, other: object, caller: FrameType) -> bool:
        excess = self._excess_over(other)
        if excess is None:
            return NotImplemented
        condition = Condition(excess, is_equality=True)
        if caller.f_code in _code_for_any_lengths:
            return self.lengths.outcome_of(condition) is True
        return self.lengths.decide(condition)

    def __eq__(self, other: object) -> bool:
        return self is other or self._is_equal(other, sys._getframe(1))

    def __ne__(self, other: object) -> bool:
        is_equal = self is other or self._is_equal(other, sys._getframe(1))
        return NotImplemented if is_equal is NotImplemented else not is_equal

    def _is_ordered(self, other: object, sign: int, or_equal: bool) -> bool:
        excess = self._excess_over(other)
        if excess is None:
            return NotImplemented
        return self.lengths.decide(Condition(excess * sign + int(or_equal), is_equality=False))

    def __gt__(self, other: object) -> bool:
        return self._is_ordered(other, 1, or_equal=False)

    def __ge__(self, other: object) -> bool:
        return self._is_ordered(other, 1, or_equal=True)

    def __lt__(self, other: object) -> bool:
        return self._is_ordered(other, -1, or_equal=False)

    def __le__(self, other: object) -> bool:
        return self._is_ordered(other, -1, or_equal=True)

    def __bool__(self) -> bool:
        return not self.lengths.decide(Condition(self.polynomial, is_equality=True))

    def __hash__(self) -> int:
        """The library's caches hold a length as itself. A user's `n in {1, 2}` needs the number."""
        if _is_users(sys._getframe(1)):
            _needing_the_number("a set or a dict")(self)
        return id(self)

    def __repr__(self) -> str:
        return placeholder_of(self.polynomial)

    def _text_for(self, caller: FrameType) -> str:
        if _is_users(caller):
            _needing_the_number("a string")(self)
        return repr(self)

    def __str__(self) -> str:
        return self._text_for(sys._getframe(1))

    def __format__(self, spec: str) -> str:
        return self._text_for(sys._getframe(1))


def placeholder_of(polynomial: Polynomial) -> str:
    """How a length is written in a message. Each call replaces those of its run-time checks with the true lengths."""
    return f"⟨{polynomial}⟩"


def with_true_lengths(text: str, placeholders: Mapping[str, Polynomial], sizes: Sizes) -> str:
    def true_length(found: re.Match[str]) -> str:
        return str(placeholders[found[0]].evaluate(sizes)) if found[0] in placeholders else found[0]

    return _PLACEHOLDER.sub(true_length, text)


def varies(value: object) -> TypeGuard[Length]:
    return type(value) is Length


def polynomial_of(length: int | np.integer) -> Polynomial:
    if not varies(length):
        return Polynomial.constant(int(length))
    length.lengths.require_use()
    return length.polynomial


def at_most(length: int) -> int:
    """The largest value that a length takes in its bucket, for a choice that only speed depends on."""
    return length.lengths.bounds(length.polynomial)[1] if varies(length) else length


def smaller(first: int, second: int) -> int:
    """`min`, which adds no guard where the two are sometimes equal but never change places."""
    return first if _never_exceeds(first, second) or second > first else second


def larger(first: int, second: int) -> int:
    """`max`, in the same way."""
    return first if _never_exceeds(second, first) or second < first else second


def _never_exceeds(first: int, second: int) -> bool:
    excess = first - second
    return excess.lengths.outcome_of(Condition(excess.polynomial, False)) is False if varies(excess) else excess <= 0
