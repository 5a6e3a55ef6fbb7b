"""What `debug_nans` and `debug_infs` look for."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from xtensor._base.arrays import is_inexact
from xtensor._core.settings import Settings
from xtensor._core.values import Buffer, Value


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

    def is_in_buffer(self, value: Value, caller: str) -> bool:
        """Reads `value` from its device only if it could hold this hazard."""
        return isinstance(value, Buffer) and value.type.dtype.kind in "fc" and self.is_in(value.to_numpy(caller))


NAN = Hazard("debug_nans", "a NaN", np.isnan)
INFINITY = Hazard("debug_infs", "an infinity", np.isinf)


def hazards_under(scopes: Collection[Settings]) -> list[Hazard]:
    """The hazards that any of the settings treats as an error."""
    return [hazard for hazard in (NAN, INFINITY) if any(getattr(scope, hazard.setting) for scope in scopes)]
