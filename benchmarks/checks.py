"""What the default run-time checks cost each training step. The two forms take turns in one process, since separate
processes differ by more than that."""

from __future__ import annotations

import time
from collections.abc import Callable

import numpy as np

import xtensor as xt
from benchmarks import models, peers

STEPS = (models.mlp, models.transformer, models.lstm, models.cnn, models.skewed_embedding)
SECONDS = 12


def main() -> None:
    peer, generator = peers.load("xtensor", xt.config.device.kind), np.random.default_rng(0)
    for model in STEPS:
        trainer = peer.trainer(*model(peer), rate=0.01)

        def seconds(checks: bool | str, step: Callable = trainer.step) -> float:
            with xt.config.override(checks=checks):
                began = time.perf_counter()
                step().item()
                return time.perf_counter() - began

        ratios, end = [], time.monotonic() + SECONDS
        while time.monotonic() < end:
            taken = {checks: seconds(checks) for checks in ("deferred", False)[:: generator.choice([-1, 1])]}
            ratios.append(taken["deferred"] / taken[False])
        medians = np.median(generator.choice(ratios, (1000, len(ratios))), axis=1)
        low, high = np.quantile(medians, [0.025, 0.975])
        print(f"| {model.__name__} | {np.median(ratios):.3f} ({low:.3f}-{high:.3f}) |", flush=True)


if __name__ == "__main__":
    main()
