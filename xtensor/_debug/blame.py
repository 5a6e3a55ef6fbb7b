"""Records the origin of each NaN or infinity that a debugging setting looks for."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xtensor._checks.sites import Origin
from xtensor._core.hazards import Hazard
from xtensor.errors import NonFiniteError, XtensorError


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
