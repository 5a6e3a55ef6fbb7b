"""What a comparison asks: `rtol`, `atol`, `exact` and `kinds`."""

from __future__ import annotations

import numbers
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from xtensor._reference.table import widened
from xtensor._verdict.judge import KINDS, NON_FINITE, is_inexact
from xtensor.errors import ArgumentError

ALL_KINDS = (*KINDS, "rounding")


class Demands(NamedTuple):
    rtol: float | None = None
    atol: float | None = None
    exact: bool = False
    kinds: tuple[str, ...] | None = None

    @property
    def only_non_finite(self) -> bool:
        """No kind counts but NaN and infinities."""
        return self.kinds is not None and set(self.kinds) <= set(NON_FINITE)

    def counts(self, kind: str) -> bool:
        """What was not checked can hide any difference but a NaN or an infinity in the outputs."""
        if self.kinds is None:
            return True
        return kind in self.kinds or (kind == "unchecked" and not self.only_non_finite)

    @np.errstate(all="ignore")
    def exceeded(self, a: np.ndarray, b: np.ndarray) -> bool:
        if (self.rtol is None and self.atol is None) or not is_inexact(a):
            return False
        a, b = widened(a), widened(b)
        return bool((np.abs(a - b) > (self.atol or 0) + (self.rtol or 0) * np.abs(b)).any())


def strictest(several: Collection[Demands]) -> Demands:
    bounded = [each for each in several if (each.rtol, each.atol) != (None, None)]
    kinds = tuple(kind for kind in ALL_KINDS if any(each.counts(kind) for each in several))
    return Demands(
        min((each.rtol or 0 for each in bounded), default=None),
        min((each.atol or 0 for each in bounded), default=None),
        any(each.exact for each in several),
        None if kinds in ((), ALL_KINDS) else kinds,
    )


def to_demands(caller: str, rtol: Any = None, atol: Any = None, exact: Any = False, kinds: Any = None) -> Demands:
    for name, bound in (("rtol", rtol), ("atol", atol)):
        if bound is not None and not (isinstance(bound, numbers.Real) and float(bound) >= 0):
            raise ArgumentError(f"[{caller}] {name} must be a number, at least 0, not {bound!r}.")
    names = [kinds] if isinstance(kinds, str) else kinds
    if kinds is not None and not (isinstance(names, Collection) and names and all(x in ALL_KINDS for x in names)):
        raise ArgumentError(f"[{caller}] kinds must list some of {', '.join(ALL_KINDS)}, not {kinds!r}.")
    rtol, atol = (None if bound is None else float(bound) for bound in (rtol, atol))
    return Demands(rtol, atol, bool(exact), tuple(kind for kind in ALL_KINDS if kind in (names or ())) or None)
