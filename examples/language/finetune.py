"""Trains on a text file. Each batch and dropout mask depends on the seed and the step alone, so resuming is exact."""

import argparse
import contextlib
import hashlib
import json
import math
import signal
import time
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from tqdm import tqdm

import xtensor as xt
from xtensor import Tensor, nn, optim

from .folders import FILES
from .tokenizer import Tokenizer

WARMUP_STEPS = 10
# What a resumed run must share with the run that it continues, besides the text.
SETTINGS = ("model", "batch", "length", "learning_rate", "seed", "bfloat16", "rank")


def read_text(path: Path, encoding: str | None) -> str:
    data = path.read_bytes()
    try:
        text = data.decode(encoding or json.detect_encoding(data))  # UTF-8, 16 or 32, with or without a mark
    except (UnicodeError, LookupError) as error:
        raise ValueError(f"{path} cannot be decoded: {error}. Name its encoding, as in --encoding cp1252.") from None
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n").strip("\n") + "\n"


def batch_at(step: int, ids: np.ndarray, args: argparse.Namespace) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(ids, args.length + 1)
    return windows[np.random.default_rng([args.seed, step]).integers(len(windows), size=args.batch)]


def make_optimizer(learning_rate: float) -> optim.Optimizer:
    rate = optim.linear_schedule(learning_rate / WARMUP_STEPS, learning_rate, WARMUP_STEPS)
    adamw = optim.adamw(rate, mask=lambda params: xt.tree.map(lambda x: x.ndim > 1, params))
    return optim.chain(optim.clip_by_global_norm(1.0), adamw)


def make_step(optimizer: optim.Optimizer, seed: int, dtype: xt.DType) -> Any:
    """The model is called with the `frozen` weights, if there are any. Those get no gradient and no moments."""

    @xt.jit(donate_argnums=0)
    def train_step(state: dict[str, Any], batch: Tensor, step: int, *frozen: Any) -> tuple[dict[str, Any], Tensor]:
        def loss_of(model: Any) -> Tensor:
            logits = nn.cast(model, dtype)(batch[:, :-1], *frozen, key=xt.random.fold_in(xt.random.key(seed), step))
            return nn.cross_entropy(logits, batch[:, 1:])

        loss, grads = xt.value_and_grad(loss_of)(state["model"])
        updates, moments = optimizer.update(grads, state["optimizer"], state["model"])
        return {"model": optim.apply_updates(state["model"], updates), "optimizer": moments}, loss

    return train_step


def losses_so_far(checkpoint: Path, settings: dict[str, Any]) -> list[float]:
    if not checkpoint.exists():
        if taken := [name for name in FILES if checkpoint.with_name(name).exists()]:
            raise ValueError(f"{checkpoint.with_name(taken[0])} would be overwritten. Choose another --out.")
        return []
    saved = xt.load_metadata(checkpoint)
    if saved.get("version") != 1:
        raise ValueError(f"{checkpoint} is not a checkpoint that this example reads. Choose another --out.")
    for name, value in settings.items():
        if saved["settings"].get(name) != value:
            was = saved["settings"].get(name)
            raise ValueError(f"{checkpoint} has {name}={was}, not {value}. Use the same, or choose another --out.")
    return saved["losses"]


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Collects the first Ctrl-C or SIGTERM, so that the loop can save before it stops. A second acts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, handlers[number])

    handlers = {number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def plot(losses: list[float], path: Path) -> None:
    steps, window = np.arange(1, len(losses) + 1), max(2, len(losses) // 20)
    means = np.convolve(losses, np.ones(window))[: len(losses)] / np.minimum(steps, window)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(steps, losses, ".", alpha=0.4, label="each step")
    axes.plot(steps, means, color="C0", label=f"mean of the last {window}")
    axes.set(title="Training loss", xlabel="step", ylabel="cross-entropy (nats a token)")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    figure.savefig(path, dpi=120)


def train(
    args: argparse.Namespace,
    model: Any,
    tokenizer: Tokenizer,
    *frozen: Any,
    mesh: xt.Mesh | None = None,
    spread: Callable[[Any], Any] = lambda moments: moments,
) -> Any:
    """Gives the trained model."""
    text = read_text(args.text, args.encoding)
    ids = np.array(tokenizer.encode(text), np.int32)
    if args.length > model.config.n_positions:
        raise ValueError(f"--length is {args.length}, but the model reads at most {model.config.n_positions} tokens.")
    if len(ids) <= args.length:
        raise ValueError(f"{args.text} has {len(ids)} tokens, too few for --length {args.length}.")
    if mesh and args.batch % mesh.shape["data"]:
        raise ValueError(f"--batch {args.batch} does not divide among data={mesh.shape['data']} devices.")
    settings = {name: getattr(args, name) for name in SETTINGS if name in args} | {
        "text": hashlib.sha256(text.encode()).hexdigest()
    }
    settings["reproducible"] = xt.config.reproducible or None  # as in a checkpoint that does not name it
    checkpoint = args.out / "checkpoint.safetensors"
    losses = losses_so_far(checkpoint, settings)
    args.out.mkdir(parents=True, exist_ok=True)

    optimizer = make_optimizer(args.learning_rate)
    state = {"model": model, "optimizer": spread(optimizer.init(model))}
    if losses:
        state = xt.load(checkpoint, like=state)
    train_step = make_step(optimizer, args.seed, xt.bfloat16 if args.bfloat16 else xt.float32)
    print(f"{len(ids):,} tokens; {'resuming after' if losses else 'starting at'} step {len(losses)}")

    steps, seconds = range(len(losses), args.steps), []
    batches = xt.prefetch((batch_at(step, ids, args) for step in steps), device=mesh and xt.Sharding(mesh, "data"))
    with batches, deferred_signals() as signals, tqdm(total=args.steps, initial=steps.start, unit="step") as bar:
        for step, batch in zip(steps, batches):
            began = time.perf_counter()
            state, loss = train_step(state, batch, step, *frozen)
            losses.append(float(loss))
            seconds.append(time.perf_counter() - began)
            if not math.isfinite(losses[-1]):
                raise ValueError(f"The loss is {losses[-1]} at step {step + 1}. Lower --learning-rate.")
            speed = args.batch * args.length / np.mean(seconds[1:][-50:] or seconds)  # the first step compiles
            bar.set_postfix_str(f"loss {losses[-1]:.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update()
            stopping = bool(signals)
            if stopping or len(losses) % args.save_every == 0 or len(losses) == args.steps:
                xt.save(checkpoint, state, {"version": 1, "settings": settings, "losses": losses})
                plot(losses, args.out / "loss.png")
            if stopping:
                raise SystemExit(f"Stopped after step {len(losses)}. Run the same command to resume.")
    print(f"loss {losses[0]:.3f} at step 1, {losses[-1]:.3f} at step {len(losses)}")
    if xt.config.reproducible:
        print(f"digest of the weights: {xt.testing.digest(state['model'])}")
    return state["model"]
