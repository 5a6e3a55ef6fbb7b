"""A moving average of weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor.nn._checks import like, wide
from xtensor.optim._base import Leaves, Optimizer, hyperparameter, optimizer


class AverageState(NamedTuple):
    weight: Tensor  # the total weight of the models so far, which approaches 1
    average: Any


def ema(decay: Any, debias: bool = True) -> Optimizer:
    """An exponential moving average, kept in at least float32. `update(model, state)` gives the average as a model, and
    the new state. Buffers and integers are the latest ones. Without `debias` the average starts from zeros."""
    share = 1 - hyperparameter("ema", "decay", decay, 1)

    def init(model: Any) -> AverageState:
        return AverageState(xt.zeros(()), Leaves("ema", model).zeros())

    def update(model: Any, state: AverageState, _: Any) -> tuple[Any, AverageState]:
        leaves, weight = Leaves("ema", model), state.weight + like(share * (1 - state.weight), state.weight)
        pairs = zip(leaves.matching(state.average), leaves.trained)
        averages = [old + like((share / weight if debias else share) * (wide(new) - old), old) for old, new in pairs]
        found = leaves.tree_of(list(map(like, averages, leaves.trained)), lambda leaf: leaf)
        return found, AverageState(weight, leaves.tree_of(averages))

    return optimizer("ema", AverageState, init, update)
