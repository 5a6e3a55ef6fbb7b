"""Checkpoints and the training loop."""

from xtensor._checkpoints.trees import load, load_metadata, save
from xtensor._loop.memory import memory_stats
from xtensor._loop.prefetch import prefetch
from xtensor._loop.profile import profile
from xtensor.errors import CheckpointError

__all__ = ["CheckpointError", "load", "load_metadata", "memory_stats", "prefetch", "profile", "save"]
