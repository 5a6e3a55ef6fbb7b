"""Questions about NumPy arrays whose dtypes may come from ml_dtypes."""

from __future__ import annotations

import numpy as np


def is_inexact(x: np.ndarray) -> bool:
    """Whether `x` holds floats or complex numbers. An array of float0 holds nothing."""
    return x.dtype.kind not in "biu" and x.dtype.itemsize > 0
