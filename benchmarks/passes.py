"""Times each of the default device's optimizing passes on and off. One that changes nothing gets no row."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import xtensor as xt
from benchmarks import models, peers
from benchmarks.timing import compile_side_by_side, median_times
from examples.llama.model import Config, Llama
from lowering.pipeline import STABLEHLO_PASSES, TRACED_PASSES, inspecting
from lowering.target import LoweringTarget

CPU_PASSES = {
    **{name: [name] for name in ("simplify", "hoist_transposes", "sparse_updates", "order_updates", "order_scatters")},
    "narrow_operands": ["narrow_operands"],
    "native_products": ["plan_threads", "native_products"],
}
CUDA_PASSES = {
    each.name: [each.name]
    for each in (*TRACED_PASSES, *STABLEHLO_PASSES)
    if each.runs_for(LoweringTarget("cuda")) and not each.runs_for(LoweringTarget("cpu"))
}


def llama(m: Any, length: int) -> models.Model:
    model = Llama(Config(8192, 256, 256, 688, 2, 4, 2, tie_word_embeddings=True), xt.random.key(0))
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
    "Transformer": models.transformer,
    "Transformer of width 768": functools.partial(models.transformer, layers=2, width=768, heads=12, tokens=(8, 512)),
    "Embedding": models.skewed_embedding,
    "Llama, 128 tokens": functools.partial(llama, length=128),
    "Llama, 1 token": functools.partial(llama, length=1),
    "Transformer in a scan": functools.partial(models.scanned_transformer, width=256),
    "RNN of width 384": functools.partial(recurrent, width=384),
    "RNN of width 1024": functools.partial(recurrent, width=1024),
    "Embedding on a schedule, in a scan": scheduled_embedding,
    "Transformer on a mesh of two": on_a_mesh,
}


CUDA_MODELS = ("LSTM", "Transformer", "Transformer of width 768", "Transformer in a scan")
CPU_MODELS = tuple(title for title in MODELS if title not in ("Transformer", "Transformer of width 768"))


class Variant(NamedTuple):
    """A training step that is lowered without the passes in `skip`."""

    skip: list[str]
    trainer: Any
    lowered: Any
    text: str


def variant_of(model: models.Model, peer: peers.Peer, skip: list[str], device: str | None = None) -> Variant:
    trainer: Any = peer.trainer(*model, rate=1e-4)
    with inspecting(skip=skip):
        lowered = trainer.update.lower(trainer.params, *trainer.batch, device=device)
        return Variant(skip, trainer, lowered, lowered.as_text())


def timed_step(variant: Variant, peer: peers.Peer) -> Callable[[], Any]:
    with inspecting(skip=variant.skip):
        variant.trainer.step()
    return lambda: peer.wait(variant.trainer.step())


def main() -> None:
    xt.config.update(cpu_devices=2)
    device = xt.config.device.kind
    peer = peers.load("xtensor", device)
    passes, titles = (CUDA_PASSES, CUDA_MODELS) if device == "cuda" else (CPU_PASSES, CPU_MODELS)
    print("| Step | Pass | Time with it over time without |\n|---|---|---|")
    for title in sys.argv[1:] or titles:
        model = MODELS[title](peer)
        whole = variant_of(model, peer, [])
        variants = {name: variant_of(model, peer, skip) for name, skip in passes.items()}
        changed = {name: variant for name, variant in variants.items() if variant.text != whole.text}
        if changed:
            compile_side_by_side(variant.lowered for variant in (whole, *changed.values()))
        for name, without in changed.items():
            on, off = median_times([timed_step(whole, peer), timed_step(without, peer)], turns=31, calls=1)
            print(f"| {title} | `{name}` | {on / off:.2f} |", flush=True)


if __name__ == "__main__":
    main()
