"""Runs the step of every example and benchmark on "cuda-sim" beside the CPU, by default and under fast math.

It fails unless the two have the same NaN and infinities, and by default are close. Name steps to run only those.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

import xtensor as xt
from benchmarks import convolutions, models, passes
from benchmarks.peers.with_xtensor import Xtensor
from examples import compare_steps, compensated, fit_ode
from examples.compare_steps import Step
from examples.gpt2 import pretrained as gpt2
from examples.gpt2.model import GPT2
from examples.language import finetune
from examples.language.generate import generate
from examples.llama import pretrained as llama
from examples.llama.model import Llama, LoRA
from lowering.fast_math import parse_policy
from xtensor._compare.choice import side_for
from xtensor._sides.subject import Subject, with_data

TOLERANCE = 1e-3
PEER = Xtensor(fuses_attention=False)  # cuDNN's attention is not simulated


def _floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _tokens(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, shape, np.int32)


def _tiny_gpt2() -> GPT2:
    return GPT2(dataclasses.replace(gpt2.UNTRAINED, n_embd=32, n_layer=1, n_head=2), xt.random.key(0))


def _tiny_llama() -> Llama:
    return Llama(dataclasses.replace(llama.UNTRAINED, num_hidden_layers=1), xt.random.key(0))


def _finetuning(model: xt.nn.Module, dtype: xt.DType, *frozen: Llama) -> Step:
    optimizer = finetune.make_optimizer(1e-4)
    state = {"model": model, "optimizer": optimizer.init(model)}
    return finetune.make_step(optimizer, 0, dtype), (state, _tokens(2, 17), 0, *frozen)


def lora() -> Step:
    frozen = _tiny_llama()
    return _finetuning(LoRA(frozen.config, 8, xt.random.key(0)), xt.float32, frozen)


def generation(model: xt.nn.Module) -> Step:
    sampling = functools.partial(generate, capacity=4, temperature=0.8, top_k=40, top_p=0.9)
    return sampling, (model, _tokens(2, 8), 4, xt.random.key(0))


def ode() -> Step:
    optimizer = xt.optim.adam(0.05, b2=0.9)
    log_rates = {name: xt.log(xt.float32(0.3)) for name in fit_ode.TRUE_RATES}
    step = fit_ode.make_step(optimizer, fit_ode.log_counts(fit_ode.TRUE_RATES))
    return step, (log_rates, optimizer.init(log_rates))


def training(model: Callable[[Any], models.Model]) -> Step:
    trainer: Any = PEER.trainer(*model(PEER), rate=0.01)
    return trainer.update, (trainer.params, *trainer.batch)


def resnet50() -> Step:
    gradient, (weights, images) = convolutions.resnet50("float32")
    return gradient, (weights, np.asarray(images)[:1, :32, :32])


def attention() -> Step:
    def loss(qkv: list[xt.Tensor]) -> xt.Tensor:
        return xt.sum(xt.nn.attention(*qkv, causal=True) ** 2)

    return xt.grad(loss), (list(_floats(3, 1, 1, 1024, 16)),)


def _few_rows(model: Callable[[Any], models.Model], rows: int) -> Callable[[Any], models.Model]:
    def make(peer: Any) -> models.Model:
        loss, params, batch = model(peer)
        return models.Model(loss, params, tuple(array[:rows] for array in batch))

    return make


# Batches and depths are cut down, since the simulator runs one thread at a time.
_small_transformer = functools.partial(models.transformer, layers=1, width=64, tokens=(2, 32))
_MODELS: dict[str, Callable[[Any], models.Model]] = {
    "mlp": models.mlp,
    "transformer": _small_transformer,
    "scanned-transformer": functools.partial(_small_transformer, layers=2, scanned=True),
    "gpt2": functools.partial(_small_transformer, dtype="bfloat16"),
    "llama": functools.partial(passes.llama, length=8),
    "lstm": _few_rows(models.lstm, 2),
    "rnn": functools.partial(passes.recurrent, width=64),
    "cnn": _few_rows(models.cnn, 2),
    "embedding": _few_rows(models.skewed_embedding, 256),
    "scheduled-embedding": passes.scheduled_embedding,
}
STEPS: dict[str, Callable[[], Step]] = {
    **{f"examples/{name}": step for name, step in compare_steps.STEPS.items()},
    "examples/gpt2-bfloat16": lambda: _finetuning(_tiny_gpt2(), xt.bfloat16),
    "examples/gpt2-generate": lambda: generation(_tiny_gpt2()),
    "examples/llama-lora": lora,
    "examples/llama-generate": lambda: generation(_tiny_llama()),
    "examples/ode": ode,
    "examples/compensated": lambda: (compensated.compensated_dot, tuple(_floats(2, 100))),
    **{name: functools.partial(training, model) for name, model in _MODELS.items()},
    "argmax": lambda: (PEER.argmax, (_floats(100, 1000),)),
    "sort": lambda: (PEER.sort, (_floats(10_000),)),
    "cumsum": lambda: (PEER.cumulative_sum, (_floats(100_000),)),
    "attention": attention,
    "resnet50": resnet50,
}


def outputs_on(side: str, step: Step, fast_math: bool = False) -> np.ndarray:
    """Every element that the whole compiled step gives. `xt.compare` would go on to check each op, which is slow."""
    function, arguments = step
    subject = Subject("simulated", function, arguments, parse_policy(fast_math))
    outputs = with_data(side_for(side).run(subject.graph, subject.arguments))
    return np.concatenate([output.astype(np.float64).ravel() for output in outputs])


def distance(found: np.ndarray, wanted: np.ndarray) -> float:
    """Relative to the norm of `wanted`. It is infinite unless the two have the same NaN and infinities."""
    finite = np.isfinite(wanted)
    if not (np.isfinite(found[finite]).all() and np.array_equal(found[~finite], wanted[~finite], equal_nan=True)):
        return math.inf
    gap = np.linalg.norm(found[finite] - wanted[finite])
    return float(gap / np.linalg.norm(wanted[finite])) if gap else 0.0


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.simulated", description=__doc__)
    parser.add_argument("steps", nargs="*", metavar="step", help=", ".join(STEPS))
    names = parser.parse_args(argv).steps or list(STEPS)
    if unknown := set(names) - set(STEPS):
        parser.error(f"there is no step {min(unknown)}; the steps are {', '.join(STEPS)}")
    failed = []
    print("| Step | Distance from the CPU by default | Under fast math |\n|---|---|---|")
    for name in names:
        with xt.config.override(device="cpu"):
            step = STEPS[name]()
            wanted = outputs_on("cpu", step)
            by_default = distance(outputs_on("cuda-sim", step), wanted)
            fast = distance(outputs_on("cuda-sim", step, fast_math=True), wanted)
        print(f"| {name} | {by_default:.0e} | {fast:.0e} |", flush=True)
        if by_default > TOLERANCE or fast == math.inf:
            failed.append(name)
    if failed:
        raise SystemExit(f"These differ from the CPU: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
