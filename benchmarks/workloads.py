"""What is timed. Each workload gives a `Work`, or None if the peer cannot do it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import models


class Work(NamedTuple):
    run: Callable[[], Any]
    check: Callable[[], Any] | None = None  # gives what the peers must agree on, if that is not what `run` gives
    peak_bytes: Callable[[], int | None] = lambda: None


class Workload(NamedTuple):
    title: str
    make: Callable[[Any], Work | None]
    target: float | None  # xtensor's time over JAX's, at most, on the CPU
    tolerance: float = 1e-3
    devices: tuple[str, ...] = ("cpu", "cuda")
    tokens: int = 0  # in each run, for a throughput
    once: bool = False  # only its first run in a process counts


def _floats(m: Any, *shape: int) -> Any:
    return m.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def eager_op(m: Any) -> Work:
    x, y = _floats(m, 16), _floats(m, 16)
    return Work(lambda: x + y)


def eager_slice(m: Any) -> Work:
    x = _floats(m, 16, 16)
    return Work(lambda: x[2:7])


def eager_grad(m: Any) -> Work:
    x, gradient = _floats(m, 16), m.gradient(lambda x: m.np.sum(m.np.tanh(x * x) * x))
    return Work(lambda: gradient(x))


def jit_call(m: Any) -> Work | None:
    f, x, y = m.compiled(lambda x, y: x + y), _floats(m, 16), _floats(m, 16)
    return f and Work(lambda: f(x, y))


def jit_pytree(m: Any) -> Work | None:
    f = m.compiled(lambda layers: [{name: x + 1 for name, x in layer.items()} for layer in layers])
    layers = [{"w": _floats(m, 16), "b": _floats(m, 16)} for _ in range(100)]
    return f and Work(lambda: f(layers), lambda: f(layers)[-1]["w"])


def _lowering(m: Any, function: Callable, *arguments: Any) -> Work | None:
    gradient = m.gradient(function)
    if m.lower(lambda x: x, _floats(m, 1)) is None:
        return None
    return Work(lambda: m.lower(gradient, *arguments), lambda: m.compiled(function)(*arguments))


def lower_transformer(m: Any) -> Work | None:
    loss, params, batch = models.transformer(m)
    return _lowering(m, loss, {name: m.tensor(x) for name, x in params.items()}, *map(m.tensor, batch))


def lower_deep(m: Any) -> Work | None:
    def deep(weights: list, x: Any) -> Any:
        return m.np.sum(functools.reduce(lambda h, w: m.np.tanh(h @ w) + h, weights, x))

    return _lowering(m, deep, [_floats(m, 8, 8) / 8 for _ in range(40)], _floats(m, 8))


def training(model: Callable[[Any], models.Model]) -> Callable[[Any], Work]:
    def make(m: Any) -> Work:
        trainer = m.trainer(*model(m), rate=0.01)
        # The second loss depends on every gradient.
        return Work(trainer.step, lambda: [trainer.step() for _ in range(2)][-1], trainer.peak_bytes)

    return make


def kernel(name: str, *shape: int) -> Callable[[Any], Work]:
    def make(m: Any) -> Work:
        x, function = _floats(m, *shape), getattr(m, name)
        function = m.compiled(function) or function
        return Work(lambda: function(x))

    return make


WORKLOADS = {
    "deep": Workload("Trace and lower a 40-layer gradient", lower_deep, 0.3, devices=("cpu",)),
    "lower": Workload("Trace and lower a transformer's gradient", lower_transformer, 0.2, devices=("cpu",)),
    "first": Workload("A transformer's first step in a second process", training(models.transformer), 0.3, once=True),
    "op": Workload("Eager op", eager_op, 1.0),
    "slice": Workload("Eager slice", eager_slice, 0.5),
    "grad": Workload("Eager grad of a small function", eager_grad, 0.2),
    "call": Workload("jit call with 2 tensors", jit_call, 1.2),
    "pytree": Workload("jit call with a 200-leaf pytree", jit_pytree, 1.2),
    "mlp": Workload("Training step: MLP", training(models.mlp), 1.0),
    "transformer": Workload("Training step: transformer", training(models.transformer), 1.0),
    "lstm": Workload("Training step: LSTM", training(models.lstm), 1.0),
    "cnn": Workload("Training step: CNN", training(models.cnn), 0.7),
    "embedding": Workload("Training step: embedding, skewed indices", training(models.skewed_embedding), None),
    "gpt2": Workload(
        "Training step: GPT-2, bfloat16", training(models.gpt2), None, 2e-2, ("cuda",), math.prod(models.GPT2_TOKENS)
    ),
    "argmax": Workload("argmax along rows of 1M floats", kernel("argmax", 1000, 1000), 0.3),
    "sort": Workload("sort of 1M floats", kernel("sort", 1_000_000), 0.3),
    "cumsum": Workload("cumulative_sum of 1M floats", kernel("cumulative_sum", 1_000_000), 0.5),
}
