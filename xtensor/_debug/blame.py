"""What `debug_nans` and `debug_infs` look for, and how the origin of each such element is recorded."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xtensor._checks.sites import Origin
from xtensor._verdict.elements import is_inexact
from xtensor.errors import NonFiniteError, XtensorError


class Hazard(NamedTuple):
    """A kind of element that a debugging setting treats as an error."""

    setting: str
    noun: str
    test: Callable[[np.ndarray], np.ndarray]

    @np.errstate(all="ignore")
    def find(self, x: np.ndarray) -> np.ndarray | None:
        """Marks the elements of `x` that are this hazard. It returns None if there are no such elements."""
        if not is_inexact(x):
            return None
        found = np.asarray(self.test(x))
        return found if found.any() else None

    def is_in(self, x: np.ndarray) -> bool:
        return self.find(x) is not None


NAN = Hazard("debug_nans", "a NaN", np.isnan)
INFINITY = Hazard("debug_infs", "an infinity", np.isinf)


class Blame(NamedTuple):
    """Where the hazards in one array came from.

    For each element, `numbers` has the position of its origin in `origins`, counting from 1, or 0 if it is no hazard.
    """

    numbers: np.ndarray
    origins: list[Origin]

    @property
    def first(self) -> Origin:
        """The origin of the array's first hazard."""
        position = np.flatnonzero(self.numbers)[0]
        return self.origins[self.numbers.flat[position] - 1]


def report(hazard: Hazard, blame: Blame, subject: str) -> XtensorError:
    """Returns the error which says that `subject` holds the hazard, and where the hazard came from."""
    return blame.first.error(NonFiniteError, f"[{hazard.setting}] {subject} holds {hazard.noun}. ")
