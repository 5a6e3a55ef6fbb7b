"""Position embeddings."""

from __future__ import annotations

import numbers
from decimal import Decimal
from typing import Any

import numpy as np

import xtensor as xt
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.nn._checks import floats, like, require_broadcast, wide


def rotary(x: Any, positions: Any = None, *, base: float = 10000.0, interleaved: bool = False) -> Tensor:
    """Rotary position embeddings, for queries or keys of shape `(..., length, width)`.

    Pair `i` of each row turns by `position * base ** (-2 * i / width)`. `positions` broadcasts to `(..., length)`, and
    counts from 0 by default. A pair is element `i` of each half, as in Llama, or two neighbours if `interleaved`.
    """
    (x,) = floats("rotary", x)
    if x.ndim < 2 or x.shape[-1] % 2:
        raise ShapeError(f"[rotary] x needs the axes (..., length, width) and an even width, but is {x.shape}.")
    if not (isinstance(base, numbers.Real) and base > 0):
        raise ArgumentError(f"[rotary] base must be a positive number, not {base!r}.")
    positions = xt.arange(x.shape[-2]) if positions is None else as_tensor(positions, "rotary")
    if positions.dtype.kind not in "iuf":
        raise DTypeError(f"[rotary] positions must be real numbers, not {positions.dtype}.")
    require_broadcast("rotary", "positions", positions, x.shape[:-1])
    return _rotated(x, positions, base=float(base), interleaved=bool(interleaved))


@fused("base", "interleaved")
def _rotated(x: Tensor, positions: Tensor, base: float, interleaved: bool) -> Tensor:
    z, half = wide(x), x.shape[-1] // 2
    # NumPy's power depends on the host's instructions.
    rates = np.array([float(Decimal(base) ** (Decimal(-n) / half)) for n in range(half)], z.dtype.dtype)
    angles = xt.astype(positions, z.dtype)[..., None] * rates
    cos, sin = xt.cos(angles), xt.sin(angles)
    first, second = (z[..., ::2], z[..., 1::2]) if interleaved else (z[..., :half], z[..., half:])
    turned = [first * cos - second * sin, second * cos + first * sin]
    return like(xt.stack(turned, axis=-1).reshape(x.shape) if interleaved else xt.concat(turned, axis=-1), x)
