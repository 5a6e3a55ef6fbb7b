"""Times each of the CPU's optimizing passes on and off. A pass that leaves a program as it is gets no row."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

import xtensor as xt
from benchmarks import models, peers
from benchmarks.timing import median_times
from examples.llama.model import Config, Llama
from lowering.pipeline import inspecting

PASSES = {
    **{name: [name] for name in ("simplify", "hoist_transposes", "sparse_updates", "order_updates", "order_scatters")},
    "thin_products": ["thin_products"],
    "native_products": ["plan_threads", "native_products"],
}


def llama(m: Any, length: int) -> models.Model:
    model = Llama(Config(8192, 256, 256, 688, 2, 4, 2), xt.random.key(0))
    leaves, structure = xt.tree.flatten(model)

    def loss(p: dict, ids: Any) -> Any:
        return xt.nn.cross_entropy(structure.unflatten([p[f"{n:02}"] for n in range(len(p))])(ids), ids)

    ids = np.random.default_rng(0).integers(8192, size=(1, length), dtype=np.int32)
    return models.Model(loss, {f"{n:02}": np.asarray(x) for n, x in enumerate(leaves)}, (ids,))


def recurrent(m: Any, width: int) -> models.Model:
    generator = np.random.default_rng(0)

    def loss(p: dict, xs: Any) -> Any:
        return m.scan(lambda h, x: xt.tanh(h @ p["w"] + x), xs[0], xs).mean()

    weight, xs = (generator.standard_normal(shape, np.float32) for shape in [(width, width), (32, 16, width)])
    return models.Model(loss, {"w": weight / width}, (xs,))


def scheduled_embedding(m: Any) -> models.Model:
    """Its one step is four of descent in a `scan`, each at a rate of its own."""
    inner, params, (ids, weights) = models.skewed_embedding(m)

    def loss(p: dict, table: Any, ids: Any, weights: Any) -> Any:
        def descend(table: Any, rate: Any) -> Any:
            return table - rate * xt.grad(inner)({"table": table}, ids, weights)["table"]

        return m.scan(descend, table, xt.linspace(0.1, 0.01, 4)).mean() * p["gain"]

    return models.Model(loss, {"gain": np.ones((), np.float32)}, (params["table"], ids[:1024], weights[:1024]))


def on_a_mesh(m: Any) -> models.Model:
    loss, params, batch = models.transformer(m, layers=2)
    rows = xt.Sharding(xt.Mesh({"data": 2}), "data")
    return models.Model(loss, params, tuple(xt.device_put(x, rows) for x in batch))


MODELS: dict[str, Callable[[Any], models.Model]] = {
    "MLP": models.mlp,
    "LSTM": models.lstm,
    "Embedding": models.skewed_embedding,
    "Llama, 128 tokens": functools.partial(llama, length=128),
    "Llama, 1 token": functools.partial(llama, length=1),
    "Transformer in a scan": functools.partial(models.scanned_transformer, width=256),
    "RNN of width 384": functools.partial(recurrent, width=384),
    "RNN of width 1024": functools.partial(recurrent, width=1024),
    "Embedding on a schedule, in a scan": scheduled_embedding,
    "Transformer on a mesh of two": on_a_mesh,
}


def main() -> None:
    xt.config.update(cpu_devices=2)
    peer = peers.load("xtensor", "cpu")
    print("| Step | Pass | Time with it over time without |\n|---|---|---|")
    for title in sys.argv[1:] or MODELS:
        model = MODELS[title](peer)

        def prepared(skip: list[str], model: models.Model = model) -> tuple[str, Callable[[], Any]]:
            trainer: Any = peer.trainer(*model, rate=1e-4)
            with inspecting(skip=skip):
                text = trainer.update.lower(trainer.params, *trainer.batch).as_text()
                trainer.step()
            return text, lambda: peer.wait(trainer.step())

        whole, with_it = prepared([])
        for name, skip in PASSES.items():
            text, without = prepared(skip)
            if text != whole:
                on, off = median_times([with_it, without], turns=31, calls=1)
                print(f"| {title} | `{name}` | {on / off:.2f} |", flush=True)


if __name__ == "__main__":
    main()
