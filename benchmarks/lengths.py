"""Serving requests of many shapes with `varying=`, beside eager PyTorch and beside `jit` for one shape, on the CPU.

It needs the `peers` and `examples` extras, and downloads all-MiniLM-L6-v2.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
import transformers

import xtensor as xt
from benchmarks.timing import median_times
from examples.embeddings.model import Encoder, load_encoder
from lowering.pipeline import inspecting
from xtensor import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VARYING = {"ids": ("batch", "length")}
FEW_BUCKETS = {"batch": (1, 8), "length": (32, 128)}
Serve = Callable[[np.ndarray], np.ndarray]


def draw_requests(count: int) -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    shapes = zip(generator.integers(1, 9, count), generator.integers(5, 129, count))
    return [generator.integers(1000, 30000, shape) for shape in shapes]


def with_torch(model: Callable) -> Serve:
    def serve(ids: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            return torch.nn.functional.normalize(model(input_ids=torch.from_numpy(ids))[0].mean(1)).numpy()

    return serve


def with_jit(encoder: Encoder, **options: object) -> Serve:
    jitted = xt.jit(lambda ids: encoder(ids), **options)
    return lambda ids: np.asarray(jitted(ids))


def with_export(encoder: Encoder, folder: str) -> Serve:
    path = Path(folder, "encoder.xtr")
    largest = xt.ShapeDtypeStruct((8, 128), xt.int64)
    xt.export(lambda ids: encoder(ids), largest, path=path, devices=["cpu"], varying=VARYING)
    program = xt.load_program(path)
    return lambda ids: np.asarray(program(ids))


def serve_all(serve: Serve, requests: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [serve(ids) for ids in requests]


def first_pass(serve: Serve, requests: Sequence[np.ndarray]) -> tuple[list[np.ndarray], int, float]:
    """The answers, how many programs were lowered for them, and the seconds that it all took."""
    passes: list[str] = []
    began = time.perf_counter()
    with inspecting(after=lambda name, _: passes.append(name)):
        answers = serve_all(serve, requests)
    return answers, passes.count("expand"), time.perf_counter() - began


def print_serving(encoder: Encoder, count: int, turns: int) -> None:
    requests = draw_requests(count)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    with tempfile.TemporaryDirectory() as folder, xt.config.override(cache_dir=None):
        contenders = {
            "Eager PyTorch": with_torch(model),
            "`jit`, powers of two": with_jit(encoder, varying=VARYING),
            f"`jit`, {FEW_BUCKETS}": with_jit(encoder, varying=VARYING, buckets=FEW_BUCKETS),
            "An export, powers of two": with_export(encoder, folder),
            "`torch.compile`": with_torch(torch.compile(model, backend="xtensor", dynamic=True)),
        }
        firsts = [first_pass(serve, requests) for serve in contenders.values()]
        runs = [lambda serve=serve: serve_all(serve, requests) for serve in contenders.values()]
        times = median_times(runs, turns, calls=1, pause=0.2)
    print(f"{count} requests, of {len({ids.shape for ids in requests})} shapes\n")
    print("| Served by | Programs lowered | First pass, s | Later passes, s | Over eager's | Largest difference |")
    print("|---|---|---|---|---|---|")
    for name, (answers, programs, first), later in zip(contenders, firsts, times):
        error = max(np.abs(ours - theirs).max() for ours, theirs in zip(answers, firsts[0][0]))
        print(f"| {name} | {programs} | {first:.1f} | {later:.2f} | {later / times[0]:.2f} | {error:.0e} |")


def print_new_lengths(encoder: Encoder) -> None:
    serve = with_jit(encoder, varying=VARYING)
    serve(np.ones((1, 128), np.int64))
    extra = []
    for length in range(65, 128):
        ids = np.ones((1, length), np.int64)
        new, repeated = (median_times([lambda ids=ids: serve(ids)], turns=1, calls=1)[0] for _ in range(2))
        extra.append(new - repeated)
    print(f"\nA new length in a known bucket takes {statistics.median(extra) * 1e3:.2f} ms more than a repeated one.")


def training_step(model: nn.Module, run: Callable) -> Callable:
    return lambda x: xt.grad(lambda model: xt.mean(run(model, x) ** 2))(model)


def print_full_buckets(encoder: Encoder) -> None:
    keys = xt.random.split(xt.random.key(0), 4)
    convolutions = nn.Sequential(nn.Conv(64, 64, (5,), key=keys[0]), nn.relu, nn.Conv(64, 64, (5,), 2, key=keys[1]))
    attention = nn.MultiHeadAttention(256, 4, key=keys[2])
    workloads = {
        "MiniLM, 1 by 8": (encoder, xt.ones((1, 8), xt.int32)),
        "MiniLM, 8 by 128": (encoder, xt.ones((8, 128), xt.int32)),
        "Gradient of causal attention, 4 by 256": (
            training_step(attention, lambda model, x: model(x, causal=True)),
            xt.random.normal(keys[0], (4, 256, 256)),
        ),
        "Gradient of an LSTM, 16 by 64": (
            training_step(nn.LSTM(128, 128, key=keys[3]), lambda model, x: model(x)[0]),
            xt.random.normal(keys[0], (16, 64, 128)),
        ),
        "Gradient of two convolutions, 8 by 1024": (
            training_step(convolutions, lambda model, x: model(x)),
            xt.random.normal(keys[0], (8, 1024, 64)),
        ),
    }
    print("\n| A full bucket | Plain `jit`, ms | With `varying=`, over that |\n|---|---|---|")
    for name, (function, x) in workloads.items():
        pair = [xt.jit(lambda x, f=function: f(x), varying=varying) for varying in (None, {"x": ("batch", "length")})]
        runs = [lambda jitted=jitted, x=x: xt.block_until_ready(jitted(x)) for jitted in pair]
        median_times(runs, turns=1, calls=1)
        plain, varying = median_times(runs, turns=21)
        print(f"| {name} | {plain * 1e3:.2f} | {varying / plain:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200, help="0 leaves serving out")
    parser.add_argument("--turns", type=int, default=3, help="passes over the requests, by turns")
    arguments = parser.parse_args()
    encoder = load_encoder(MODEL)
    if arguments.requests:
        print_serving(encoder, arguments.requests, arguments.turns)
    print_new_lengths(encoder)
    print_full_buckets(encoder)


if __name__ == "__main__":
    main()
