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


MODELS: dict[str, Callable[[Any], models.Model]] = {
    "MLP": models.mlp,
    "LSTM": models.lstm,
    "Embedding": models.skewed_embedding,
    "Llama, 128 tokens": functools.partial(llama, length=128),
    "Llama, 1 token": functools.partial(llama, length=1),
    "Transformer in a scan": functools.partial(models.scanned_transformer, width=256),
}


def main() -> None:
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
                on, off = median_times([with_it, without], calls=2)
                print(f"| {title} | `{name}` | {on / off:.2f} |", flush=True)


if __name__ == "__main__":
    main()
