"""Times functions side by side in one process."""

from __future__ import annotations

import timeit
from collections.abc import Callable
from typing import Any

import numpy as np


def median_times(runs: list[Callable[[], Any]], turns: int = 11, calls: int = 5) -> np.ndarray:
    """The runs take turns, since the machine's speed drifts."""
    return np.median([[timeit.timeit(run, number=calls) / calls for run in runs] for _ in range(turns)], axis=0)
