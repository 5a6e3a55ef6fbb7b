"""What a comparison asks for: `rtol`, `atol`, `exact` and `kinds`."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from xtensor._base.arrays import is_inexact
from xtensor._reference.table import widened
from xtensor._verdict.elements import KINDS, NON_FINITE
from xtensor.errors import ArgumentError

ALL_KINDS = (*KINDS, "rounding")


class Demands(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    exact: bool = False
    kinds: tuple[str, ...] | None = None  # None stands for every kind

    @property
    def has_tolerance(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def only_non_finite(self) -> bool:
        """Whether NaN and infinity are the only kinds that count."""
        return self.kinds is not None and set(self.kinds) <= set(NON_FINITE)

    def counts(self, kind: str) -> bool:
        """Whether a difference of this kind makes the sides disagree."""
        if self.kinds is None:
            return True
        # Ops that were not checked can hide any difference, except a NaN or an infinity in the outputs.
        return kind in self.kinds or (kind == "unchecked" and not self.only_non_finite)

    @np.errstate(all="ignore")
    def exceeded(self, a: np.ndarray, b: np.ndarray) -> bool:
        """Whether `a` is further from `b` than `rtol` and `atol` allow."""
        if not self.has_tolerance or not is_inexact(a):
            return False
        a = widened(a)
        b = widened(b)
        allowed = (self.atol or 0) + (self.rtol or 0) * np.abs(b)
        return bool((np.abs(a - b) > allowed).any())


def strictest(several: Collection[Demands]) -> Demands:
    """Returns demands that ask for everything that any of `several` asks for."""
    bounded = [each for each in several if each.has_tolerance]
    kinds = tuple(kind for kind in ALL_KINDS if any(each.counts(kind) for each in several))
    return Demands(
        rtol=min((each.rtol or 0 for each in bounded), default=None),
        atol=min((each.atol or 0 for each in bounded), default=None),
        exact=any(each.exact for each in several),
        kinds=None if kinds in ((), ALL_KINDS) else kinds,
    )


def to_demands(
    caller: str, rtol: object = None, atol: object = None, exact: object = False, kinds: object = None
) -> Demands:
    """Validates the arguments that a user gave to `caller`."""
    return Demands(
        rtol=_parse_tolerance(caller, "rtol", rtol),
        atol=_parse_tolerance(caller, "atol", atol),
        kinds=_parse_kinds(caller, kinds),
        exact=bool(exact),
    )


def _parse_tolerance(caller: str, name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, numbers.Real) and float(value) >= 0:
        return float(value)
    raise ArgumentError(f"[{caller}] {name} must be a number, at least 0, not {value!r}.")


def _parse_kinds(caller: str, kinds: object) -> tuple[str, ...] | None:
    if kinds is None:
        return None
    names = [kinds] if isinstance(kinds, str) else kinds
    if isinstance(names, Collection) and names and all(name in ALL_KINDS for name in names):
        return tuple(kind for kind in ALL_KINDS if kind in names)
    raise ArgumentError(f"[{caller}] kinds must list some of {', '.join(ALL_KINDS)}, not {kinds!r}.")
