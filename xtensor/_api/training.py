"""Checkpoints and the training loop."""

from xtensor._training.checkpoints.trees import load, load_metadata, save
from xtensor._training.memory import memory_stats
from xtensor._training.prefetch import prefetch
from xtensor._training.profile import profile
from xtensor.errors import CheckpointError

__all__ = ["CheckpointError", "load", "load_metadata", "memory_stats", "prefetch", "profile", "save"]
