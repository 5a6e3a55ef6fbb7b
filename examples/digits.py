"""Trains a classifier on scikit-learn's handwritten digits, with a jitted step that donates its parameters."""

import argparse
import time
from itertools import pairwise

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import xtensor as xt

WIDTHS = (64, 256, 256, 10)
EPOCHS, BATCH, RATE, MOMENTUM = 80, 64, 0.05, 0.9
NOISE = 0.2  # added to the training pixels, against overfitting
Layers = list[dict[str, xt.Tensor]]


def initial_layers(generator: np.random.Generator) -> Layers:
    return [
        {"weight": xt.float32(generator.normal(0, inputs**-0.5, (inputs, outputs))), "bias": xt.zeros(outputs)}
        for inputs, outputs in pairwise(WIDTHS)
    ]


def logits_of(layers: Layers, x: xt.Tensor) -> xt.Tensor:
    for layer in layers[:-1]:
        x = xt.nn.relu(x @ layer["weight"] + layer["bias"])
    return x @ layers[-1]["weight"] + layers[-1]["bias"]


def loss_of(layers: Layers, images: xt.Tensor, labels: xt.Tensor) -> xt.Tensor:
    return xt.nn.cross_entropy(logits_of(layers, images), labels)


@xt.jit(donate_argnums=(0, 1))
def train_step(
    layers: Layers, velocity: Layers, images: xt.Tensor, labels: xt.Tensor, rate: float
) -> tuple[Layers, Layers, xt.Tensor]:
    loss, gradient = xt.value_and_grad(loss_of)(layers, images, labels)
    velocity = xt.tree.map(lambda v, g: MOMENTUM * v + g, velocity, gradient)
    return xt.tree.map(lambda p, v: p - rate * v, layers, velocity), velocity, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reproducible", action="store_true", help="give the same weights on every device")
    if parser.parse_args().reproducible:
        xt.config.update(reproducible=True)
    started = time.perf_counter()
    images, labels = load_digits(return_X_y=True)
    train_images, test_images, train_labels, test_labels = train_test_split(
        (images / 16).astype(np.float32), labels, test_size=0.2, stratify=labels, random_state=0
    )
    generator = np.random.default_rng(0)
    layers = initial_layers(generator)
    velocity = xt.tree.map(xt.zeros_like, layers)

    epochs = trange(EPOCHS, desc=f"Training on {xt.config.device}", unit="epoch")
    for epoch in epochs:
        rate = RATE * (1 - epoch / EPOCHS)  # a new value does not recompile
        order = generator.permutation(len(train_images))
        noisy = train_images + NOISE * generator.standard_normal(train_images.shape, np.float32)
        for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            layers, velocity, loss = train_step(layers, velocity, noisy[batch], train_labels[batch], rate)
        epochs.set_postfix(loss=f"{loss:.4f}", refresh=False)

    predicted = xt.argmax(logits_of(layers, xt.asarray(test_images)), axis=1)
    accuracy = xt.mean(predicted == test_labels)
    print(f"Accuracy on {len(test_labels)} held-out images: {accuracy:.1%}, in {time.perf_counter() - started:.1f} s")
    if xt.config.reproducible:
        print(f"Digest of the weights: {xt.testing.digest(layers)}")


if __name__ == "__main__":
    main()
