"""The first values of parameters. They are drawn as PyTorch draws them."""

from __future__ import annotations

import math
from typing import Any

import xtensor as xt
from lowering.dtypes import DType, Shape
from xtensor._core.context import library
from xtensor._core.operands import dtype_or_default
from xtensor._core.tensor import Tensor
from xtensor.errors import DTypeError


def parameter_dtype(name: str, dtype: Any) -> DType:
    found = dtype_or_default(dtype, name)
    if found.kind != "f":
        raise DTypeError(f"[{name}] Parameters have a real floating dtype, not {found}.")
    return found


@library
def uniform_parameters(name: str, key: Any, dtype: Any, fan_in: int, *shapes: Shape | None) -> list[Any]:
    """A tensor within `1 / sqrt(fan_in)` of zero for each shape, and None for None."""
    dtype, bound = parameter_dtype(name, dtype), 1 / math.sqrt(fan_in)

    def draw(key: Tensor, shape: Shape | None) -> Tensor | None:
        return None if shape is None else xt.random.uniform(key, shape, dtype, -bound, bound)

    return list(map(draw, xt.random.split(key, len(shapes)), shapes))
