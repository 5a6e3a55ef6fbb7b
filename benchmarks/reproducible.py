"""What reproducible mode costs, over the default policy, on the default device."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import xtensor as xt
from benchmarks import models, peers
from benchmarks.timing import median_times

STEPS = (models.mlp, models.transformer, models.lstm, models.cnn)


def step_of(model: Callable[[Any], models.Model], reproducible: bool) -> tuple[Callable[[], Any], int]:
    peer = peers.load("xtensor", xt.config.device.kind)
    trainer = peer.trainer(*model(peer), rate=1e-3)
    in_mode = xt.config.override(reproducible=reproducible)
    return in_mode(lambda: peer.wait(trainer.step())), in_mode(trainer.peak_bytes)()


def cancelling(size: int, spread: int) -> list[np.ndarray]:
    """In each entry of their product the terms span `2**(4 * spread)`, and all but one cancel."""
    generator = np.random.default_rng(0)
    x, y = (
        np.ldexp(generator.uniform(1, 2, (size // 2, size)), generator.integers(-spread, spread, (size // 2, size)))
        for _ in "xy"
    )
    x, y = np.concatenate([x, -x]).T.copy(), np.concatenate([y, y])
    x[:, 0], x[:, size // 2], y[0] = 2.0**-60, 0, 2.0**-60
    return [x.astype(np.float32), y.astype(np.float32)]


def product_of(operands: list[np.ndarray], reproducible: bool) -> tuple[Callable[[], Any], int]:
    multiply, given = xt.jit(lambda x, y: x @ y, reproducible=reproducible), list(map(xt.asarray, operands))
    return lambda: multiply(*given).block_until_ready(), multiply.lower(*given).compile().memory().peak_bytes


def main() -> None:
    work: dict[str, tuple[Callable[..., Any], Any]] = {model.__name__: (step_of, model) for model in STEPS}
    work |= {f"cancelling-{4 * spread}": (product_of, cancelling(512, spread)) for spread in (8, 126)}
    print("| Work | Default, ms | Reproducible, ms | Time | Memory |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or work:
        prepare, given = work[name]
        runs, sizes = zip(*[prepare(given, reproducible) for reproducible in (False, True)])
        median_times(list(runs), turns=1, calls=2)
        usual, exact = median_times(list(runs), turns=15, calls=3) * 1e3
        print(f"| {name} | {usual:.3g} | {exact:.3g} | {exact / usual:.1f} | {sizes[1] / sizes[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
