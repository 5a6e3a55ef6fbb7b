"""The models, written once over a peer's functions, with the same parameters and data for every peer."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np


class Model(NamedTuple):
    loss: Callable[..., Any]  # of the parameters and the batch
    params: dict[str, np.ndarray]
    batch: tuple[np.ndarray, ...]


class _Draws:
    def __init__(self) -> None:
        self.generator = np.random.default_rng(0)
        self.params: dict[str, np.ndarray] = {}

    def floats(self, *shape: int) -> np.ndarray:
        return self.generator.standard_normal(shape, np.float32)

    def labels(self, classes: int, *shape: int) -> np.ndarray:
        return self.generator.integers(0, classes, shape, np.int32)

    def layer(self, name: str, *shape: int) -> None:
        self.params[f"{name}.w"] = self.floats(*shape) / np.float32(np.prod(shape[:-1]) ** 0.5)
        self.params[f"{name}.b"] = np.zeros(shape[-1], np.float32)

    def norm(self, name: str, width: int) -> None:
        self.params[f"{name}.w"], self.params[f"{name}.b"] = np.ones(width, np.float32), np.zeros(width, np.float32)


def _of(params: dict[str, Any], name: str) -> tuple[Any, Any]:
    return params[f"{name}.w"], params[f"{name}.b"]


def mlp(m: Any) -> Model:
    draw = _Draws()
    for n, shape in enumerate(pairwise((784, 512, 512, 10))):
        draw.layer(str(n), *shape)

    def loss(p: dict, x: Any, labels: Any) -> Any:
        for name in "01":
            x = m.relu(m.linear(x, *_of(p, name)))
        return m.cross_entropy(m.linear(x, *_of(p, "2")), labels)

    return Model(loss, draw.params, (draw.floats(128, 784), draw.labels(10, 128)))


def cnn(m: Any) -> Model:
    draw = _Draws()
    for n, channels in enumerate(pairwise((3, 32, 64, 64))):
        draw.layer(str(n), 3, 3, *channels)
    draw.layer("head", 4 * 4 * 64, 10)

    def loss(p: dict, x: Any, labels: Any) -> Any:
        for name in "012":
            x = m.conv_block(x, *_of(p, name))
        return m.cross_entropy(m.linear(x.reshape(len(x), -1), *_of(p, "head")), labels)

    return Model(loss, draw.params, (draw.floats(32, 32, 32, 3), draw.labels(10, 32)))


def lstm(m: Any) -> Model:
    draw = _Draws()
    draw.layer("input", 64, 4 * 128)
    draw.params["hidden"] = draw.floats(128, 4 * 128) / np.float32(128**0.5)
    draw.layer("head", 128, 64)

    def loss(p: dict, x: Any, labels: Any) -> Any:
        outputs = m.lstm(x, p["input.w"], p["hidden"], p["input.b"])
        return m.cross_entropy(m.linear(outputs, *_of(p, "head")), labels)

    return Model(loss, draw.params, (draw.floats(32, 64, 64), draw.labels(64, 32, 64)))


def transformer(
    m: Any,
    layers: int = 4,
    width: int = 128,
    heads: int = 4,
    tokens: tuple = (8, 64),
    vocabulary: int = 1000,
    dtype: str = "float32",
    scanned: bool = False,
) -> Model:
    """A GPT with float32 parameters, which computes in `dtype`."""
    draw = _Draws()
    draw.params |= {"words": draw.floats(vocabulary, width) / 50, "places": draw.floats(tokens[1], width) / 50}
    for n in range(layers):
        for name, shape in {"qkv": (1, 3), "mix": (1, 1), "up": (1, 4), "down": (4, 1)}.items():
            draw.layer(f"{n}.{name}", shape[0] * width, shape[1] * width)
        draw.norm(f"{n}.first", width)
        draw.norm(f"{n}.second", width)
    draw.norm("last", width)
    for name in [name for name in draw.params if scanned and name.startswith("0.")]:
        draw.params[name] = np.stack([draw.params.pop(f"{n}{name[1:]}") for n in range(layers)])

    def block(x: Any, p: dict, n: int) -> Any:
        qkv = m.linear(m.layer_norm(x, *_of(p, f"{n}.first")), *_of(p, f"{n}.qkv")).reshape(*tokens, 3, heads, -1)
        x = x + m.linear(m.attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2]).reshape(x.shape), *_of(p, f"{n}.mix"))
        return x + m.linear(
            m.gelu(m.linear(m.layer_norm(x, *_of(p, f"{n}.second")), *_of(p, f"{n}.up"))), *_of(p, f"{n}.down")
        )

    def loss(p: dict, ids: Any, labels: Any) -> Any:
        p = {name: m.cast(x, dtype) for name, x in p.items()}
        x = m.embed(p["words"], ids) + p["places"]
        if scanned:
            x = m.scan(lambda x, layer: block(x, layer, 0), x, {name: y for name, y in p.items() if name[0] == "0"})
        for n in () if scanned else range(layers):
            x = block(x, p, n)
        return m.cross_entropy(m.layer_norm(x, *_of(p, "last")) @ p["words"].T, labels)

    return Model(loss, draw.params, (draw.labels(vocabulary, *tokens), draw.labels(vocabulary, *tokens)))


def scanned_transformer(m: Any, width: int = 768, dtype: str = "float32") -> Model:
    return transformer(m, layers=3, width=width, heads=width // 64, tokens=(4, 128), dtype=dtype, scanned=True)


GPT2_TOKENS = (8, 1024)


def gpt2(m: Any) -> Model:
    return transformer(m, layers=12, width=768, heads=12, tokens=GPT2_TOKENS, vocabulary=50304, dtype="bfloat16")


def skewed_embedding(m: Any) -> Model:
    """Zipf's law sends many gradients to a few rows, which is the hard case for a repeatable scatter."""
    draw = _Draws()
    ids = (np.minimum(draw.generator.zipf(1.2, 8192), 16384) - 1).astype(np.int32)

    def loss(p: dict, ids: Any, weights: Any) -> Any:
        return (m.embed(p["table"], ids) * weights).mean()

    return Model(loss, {"table": draw.floats(16384, 256)}, (ids, draw.floats(8192, 256) + 1))
