"""The record of one sample call."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, Shape


@dataclasses.dataclass(frozen=True)
class Sample:
    """`function` takes tensors of `shapes`, all of one dtype, and gives a pytree of tensors."""

    name: str
    function: Callable[..., Any]
    shapes: tuple[Shape, ...]
    kinds: str = "biufc"  # the dtype kinds that it takes
    domain: tuple[float, float] = (-2.0, 2.0)  # where it is defined, and smooth almost everywhere
    elementwise: bool = False  # it takes any shape, so it can run over a grid of edge values
    half_precision: bool = True  # it takes 16-bit floats
    any_values: bool = True  # its bounds hold for operands from the whole range, mixed at random
    sorts: bool = False  # a GPU sorts for it, which is slow to simulate, so one call holds every special value

    def takes(self, dtype: DType) -> bool:
        return dtype.kind in self.kinds and (self.half_precision or not dtype.narrow)

    def arguments(self, dtype: DType, generator: np.random.Generator, leading: Shape = ()) -> list[np.ndarray]:
        """Random arguments inside the domain, with `leading` axes before their own."""

        def draw(shape: Shape) -> np.ndarray:
            if dtype.kind in "biu":
                low = -5 if dtype.kind == "i" else 0
                stop = 2 if dtype is dtypes.bool_ else 6
                return generator.integers(low, stop, shape)
            real = generator.uniform(*self.domain, shape)
            return real + 1j * generator.uniform(0.2, 1.0, shape) if dtype.kind == "c" else real

        return [np.asarray(draw(leading + shape)).astype(dtype.dtype) for shape in self.shapes]


def elementwise(function: Callable[..., Any], arity: int, kinds: str = "biufc", **options: Any) -> Sample:
    """Makes the sample of an elementwise function. Its operands after the first are broadcast."""
    name = options.pop("name", function.__name__)
    return Sample(name, function, ((2, 3), (3,), (2, 1))[:arity], kinds, elementwise=True, **options)
