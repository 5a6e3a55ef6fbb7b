"""Compares one whole training step, op by op, between the CPU and another side."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits

import xtensor as xt

from . import digits
from .gpt2 import pretrained
from .language import finetune

Step = tuple[Callable[..., Any], tuple[Any, ...]]


def digits_step() -> Step:
    """The demo's step, on the first batch of the digits."""
    images, labels = load_digits(return_X_y=True)
    layers = digits.initial_layers(np.random.default_rng(0))
    batch = (images[: digits.BATCH] / 16).astype(np.float32), labels[: digits.BATCH]
    return digits.train_step, (layers, xt.tree.map(xt.zeros_like, layers), *batch, digits.RATE)


def gpt2_step() -> Step:
    """A fine-tuning step of the small GPT-2, with dropout, clipping and AdamW, on this file's text."""
    model, tokenizer = pretrained.load("random")
    optimizer = finetune.make_optimizer(1e-4)
    batch = np.array(tokenizer.encode(Path(__file__).read_text("utf-8"))[:130], np.int32).reshape(2, 65)
    state = {"model": model, "optimizer": optimizer.init(model)}
    return finetune.make_step(optimizer, 0, xt.float32), (state, batch, 0)


STEPS = {"digits": digits_step, "gpt2": gpt2_step}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.compare_steps", description=__doc__)
    parser.add_argument("model", choices=STEPS)
    parser.add_argument("side", help="cuda, cuda-sim or reference")
    parser.add_argument("--json", type=Path, help="where to write the report")
    options = parser.parse_args()
    with xt.config.override(device="cpu"):
        step, arguments = STEPS[options.model]()
        try:
            report = xt.compare(step, *arguments, on=("cpu", options.side))
        except xt.XtensorError as error:
            raise SystemExit(f"error: {error}") from None
    if options.json:
        options.json.write_text(report.to_json() + "\n")
    print(f"{report}\n{options.model}: the sides {'agree' if report.ok else 'differ'}.")
    raise SystemExit(not report.ok)


if __name__ == "__main__":
    main()
