"""Each library in its fastest idiomatic form, behind the interface of `Peer`."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

NAMES = ("xtensor", "xtensor-fast", "jax", "torch", "torch-compile", "jax-highest")
USUAL = {"cpu": NAMES[:4], "cuda": NAMES}


class Peer:
    """Besides these methods, a peer has the functions that `benchmarks.models` calls, and its array module as `np`."""

    np: Any

    def tensor(self, array: np.ndarray) -> Any:
        raise NotImplementedError

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x, np.float64)

    def wait(self, result: Any) -> None:
        raise NotImplementedError

    def compiled(self, function: Callable) -> Callable | None:
        """None if the library has no compiler to call."""
        raise NotImplementedError

    def gradient(self, function: Callable) -> Callable:
        raise NotImplementedError

    def trainer(self, loss: Callable, params: dict[str, np.ndarray], batch: tuple, rate: float) -> Trainer:
        raise NotImplementedError

    def lower(self, function: Callable, *arguments: Any) -> str | None:
        """Traces `function` anew, and gives its StableHLO."""
        return None


class Trainer:
    """Plain gradient descent on one batch."""

    def step(self) -> Any:
        """Updates the parameters, and gives the loss."""
        raise NotImplementedError

    def peak_bytes(self) -> int | None:
        return None


def load(name: str, device: str) -> Peer:
    library, _, variant = name.partition("-")
    return importlib.import_module(f"benchmarks.peers.with_{library}").make(device, bool(variant))
