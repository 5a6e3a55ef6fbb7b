"""Optimizers as pairs of pure functions, and learning-rate schedules."""

from xtensor.optim._average import ema
from xtensor.optim._base import Optimizer, apply_updates
from xtensor.optim._rules import adam, adamw, sgd
from xtensor.optim._schedules import (
    cosine_decay_schedule,
    exponential_decay,
    join_schedules,
    linear_schedule,
    warmup_cosine_decay_schedule,
)
from xtensor.optim._wrappers import accumulate, chain, clip_by_global_norm, freeze, global_norm, loss_scaling

__all__ = [
    "Optimizer", "accumulate", "adam", "adamw", "apply_updates", "chain", "clip_by_global_norm",
    "cosine_decay_schedule", "ema", "exponential_decay", "freeze", "global_norm", "join_schedules", "linear_schedule",
    "loss_scaling", "sgd", "warmup_cosine_decay_schedule",
]  # fmt: skip
