"""Learning rates as functions of the count of earlier steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import xtensor as xt
from xtensor._core.tensor import Tensor
from xtensor._ops.base import to_integer, to_integers
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError
from xtensor.nn._checks import positive
from xtensor.optim._base import hyperparameter

Schedule = Callable[[Any], Tensor]


def _schedule(rate: Callable[[Tensor], Tensor]) -> Schedule:
    return fused()(lambda count: rate(xt.astype(xt.asarray(count), xt.float_)))


def _between(start: Any, end: Any, share_of_start: Tensor) -> Tensor:
    return start * share_of_start + end * (1 - share_of_start)


def linear_schedule(init_value: float, end_value: float, transition_steps: int) -> Schedule:
    """Goes in a straight line from `init_value` to `end_value`, and stays there."""
    name = "linear_schedule"
    start, end = hyperparameter(name, "init_value", init_value), hyperparameter(name, "end_value", end_value)
    steps = positive(name, "transition_steps", transition_steps)
    return _schedule(lambda count: _between(end, start, xt.minimum(count / steps, 1)))


def exponential_decay(
    init_value: float, transition_steps: int, decay_rate: float, *, staircase: bool = False
) -> Schedule:
    """Shrinks by `decay_rate` over every `transition_steps`: smoothly, or all at once if `staircase`."""
    name = "exponential_decay"
    start, factor = hyperparameter(name, "init_value", init_value), hyperparameter(name, "decay_rate", decay_rate)
    steps = positive(name, "transition_steps", transition_steps)
    return _schedule(lambda count: start * factor ** (count // steps if staircase else count / steps))


def cosine_decay_schedule(init_value: float, decay_steps: int, alpha: float = 0.0) -> Schedule:
    """Falls along half a cosine from `init_value` to `alpha * init_value`, and stays there."""
    name = "cosine_decay_schedule"
    start, alpha = hyperparameter(name, "init_value", init_value), hyperparameter(name, "alpha", alpha)
    steps = positive(name, "decay_steps", decay_steps)
    return _schedule(lambda count: start * _between(1, alpha, _half_cosine(count / steps)))


def _half_cosine(progress: Tensor) -> Tensor:
    """`(1 + cos(pi * progress)) / 2`, in a form that keeps its digits near the end."""
    return xt.square(xt.sin(math.pi / 2 * xt.maximum(1 - progress, 0)))


def warmup_cosine_decay_schedule(
    init_value: float, peak_value: float, warmup_steps: int, decay_steps: int, end_value: float = 0.0
) -> Schedule:
    """Rises in a line to `peak_value`, then falls along half a cosine. `decay_steps` includes the warm-up."""
    name = "warmup_cosine_decay_schedule"
    start, peak = hyperparameter(name, "init_value", init_value), hyperparameter(name, "peak_value", peak_value)
    end = hyperparameter(name, "end_value", end_value)
    warmup, steps = to_integer(name, "warmup_steps", warmup_steps), positive(name, "decay_steps", decay_steps)
    if not 0 <= warmup < steps:
        raise ArgumentError(f"[{name}] warmup_steps must be from 0 to below decay_steps ({steps}), not {warmup}.")

    def rate(count: Tensor) -> Tensor:
        falling = _between(peak, end, _half_cosine((count - warmup) / (steps - warmup)))
        return xt.where(count < warmup, _between(peak, start, count / max(warmup, 1)), falling)

    return _schedule(rate)


def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Takes up the next schedule at each boundary, and counts its steps from there."""
    name = "join_schedules"
    parts, starts = list(schedules), [0, *to_integers(name, "boundaries", boundaries)]
    if len(parts) != len(starts) or starts != sorted(starts) or not all(map(callable, parts)):
        raise ArgumentError(f"[{name}] {len(parts)} functions need one fewer rising boundaries, not {boundaries}.")

    def rate(count: Tensor) -> Tensor:
        found = xt.asarray(parts[0](count))
        for schedule, start in zip(parts[1:], starts[1:]):
            found = xt.where(count < start, found, schedule(xt.maximum(count - start, 0)))
        return found

    return fused()(lambda count: rate(xt.asarray(count)))
