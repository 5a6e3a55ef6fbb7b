"""Threefry-2x32, one round at a time."""

from __future__ import annotations

import numpy as np

from xtensor._reference.table import Table

reference = Table()

_ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)


@reference("threefry")
def _threefry(*operands: np.ndarray) -> np.ndarray:
    key0, key1, counter0, counter1 = (x.ravel() for x in operands)  # NumPy warns when a 0-d sum wraps
    keys = [key0, key1, key0 ^ key1 ^ np.uint32(0x1BD11BDA)]
    left = counter0 + key0
    right = counter1 + key1
    for step in range(20):
        distance = _ROTATIONS[step % 8]
        left = left + right
        right = left ^ (right << distance | right >> (32 - distance))
        if step % 4 == 3:
            injection = step // 4 + 1
            left = left + keys[injection % 3]
            right = right + keys[(injection + 1) % 3] + injection
    return (left.astype(np.uint64) << 32 | right).reshape(operands[0].shape)
