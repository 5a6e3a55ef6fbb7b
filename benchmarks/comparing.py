"""What `xt.compare` costs between the default device and the reference, with nothing compiled beforehand."""

from __future__ import annotations

import time
from typing import Any

import numpy as np

import xtensor as xt
from benchmarks import models, peers


def transformer_step() -> tuple[Any, ...]:
    loss, params, batch = models.transformer(peers.load("xtensor", xt.config.device.kind))

    def step(params: Any, *batch: Any) -> Any:
        value, gradient = xt.value_and_grad(loss)(params, *batch)
        return xt.tree.map(lambda w, g: w - 0.01 * g, params, gradient), value

    return step, params, *batch


def gradient_of_a_long_scan() -> tuple[Any, ...]:
    def loss(w: Any, xs: Any) -> Any:
        return xt.sum(xt.scan(lambda h, x: (xt.tanh(h @ w + x), h), xt.zeros(16), xs)[1] ** 2)

    generator = np.random.default_rng(0)
    return (
        xt.grad(loss),
        generator.standard_normal((16, 16), np.float32) / 4,
        generator.standard_normal((1000, 16), np.float32),
    )


def main() -> None:
    xt.config.update(cache_dir=None)
    for make in (transformer_step, gradient_of_a_long_scan):
        call, began = make(), time.perf_counter()
        report = xt.compare(*call, on=(xt.config.device, "reference"))
        print(f"{make.__name__}: {time.perf_counter() - began:.1f} s; the sides {'agree' if report.ok else 'differ'}")


if __name__ == "__main__":
    main()
