"""A transformer of width 768, its layers in a `scan`, trained with AdamW, beside JAX on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from benchmarks import models, peers
from benchmarks.timing import median_times


def stepper(name: str, dtype: str) -> Callable[[], float]:
    m: Any = peers.load(name, "cpu")
    loss, params, batch = models.scanned_transformer(m, dtype=dtype)

    def adamw(p: Any, mean: Any, square: Any, g: Any, count: Any) -> tuple[Any, ...]:
        mean, square = 0.9 * mean + 0.1 * g, 0.999 * square + 0.001 * g * g
        direction = mean / (1 - 0.9**count) / (m.np.sqrt(square / (1 - 0.999**count)) + 1e-8)
        return p - 1e-4 * (direction + 0.01 * p), mean, square

    def update(state: dict, count: Any, *batch: Any) -> tuple[dict, Any]:
        value, gradient = m.library.value_and_grad(loss)({key: each[0] for key, each in state.items()}, *batch)
        return {key: adamw(*each, gradient[key], count) for key, each in state.items()}, value

    compiled, given = m.library.jit(update, donate_argnums=0), list(map(m.tensor, batch))
    state, losses = {key: (m.tensor(x), m.tensor(x * 0), m.tensor(x * 0)) for key, x in params.items()}, []

    def step() -> float:
        nonlocal state
        state, value = compiled(state, m.np.float32(len(losses) + 1), *given)
        m.wait(state)
        losses.append(float(value))
        return losses[-1]

    return step


if __name__ == "__main__":
    for dtype in ("float32", "bfloat16"):
        steps = [stepper(name, dtype) for name in ("xtensor", "jax")]
        ours, theirs = ([step(), step()][-1] for step in steps)
        assert abs(ours - theirs) < 0.02 * theirs, (ours, theirs)
        ours, theirs = median_times(steps, turns=7, calls=1)
        print(f"| {dtype} | {ours * 1e3:.0f} | {theirs * 1e3:.0f} | {ours / theirs:.2f} |", flush=True)
