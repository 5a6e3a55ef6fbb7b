"""Draws the guides' charts from the guides' own code. It needs matplotlib."""

import re
import runpy
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

import xtensor as xt

HERE = Path(__file__).parent
BLUE, ORANGE = "#1f6fb4", "#e8912d"


def run_file(guide: str, name: str, folder: Path) -> dict[str, Any]:
    """Runs one of a guide's files as a module, and returns its variables."""
    blocks = re.findall(rf"^```python\n(# {re.escape(name)}.*?)^```", (HERE / guide).read_text(), re.M | re.S)
    (folder / name).write_text("\n".join(blocks))
    return runpy.run_path(str(folder / name))


def save(name: str, xlabel: str, ylabel: str) -> None:
    plt.xlabel(xlabel)
    plt.ylabel(ylabel)
    plt.legend(frameon=False)
    plt.savefig(HERE / name, bbox_inches="tight", metadata={"Date": None, "Creator": None})
    plt.close()


def draw_losses(folder: Path) -> None:
    guide = run_file("train-and-resume.md", "train.py", folder)

    def train(state: Any, steps: int) -> tuple[Any, list[float]]:
        losses = []
        for _ in range(steps):
            state, loss = guide["train_step"](state, guide["points"], guide["labels"])
            losses.append(float(loss))
        return state, losses

    _, straight = train(guide["fresh_state"](), 400)
    stopped, _ = train(guide["fresh_state"](), 200)
    xt.save(folder / "stopped.safetensors", stopped)
    _, resumed = train(xt.load(folder / "stopped.safetensors", like=guide["fresh_state"]()), 200)

    plt.semilogy(range(1, 401), straight, color=ORANGE, linewidth=2.5, label="never stopped")
    plt.semilogy(range(201, 401), resumed, color=BLUE, linewidth=0.9, label="resumed after step 200")
    plt.axvline(200, color="gray", linestyle=":")
    plt.yticks([0.01, 0.1, 1], ["0.01", "0.1", "1"])
    save("resumed-loss.svg", "step", "loss on the batch")


def draw_sums(folder: Path) -> None:
    guide = run_file("same-bits.md", "order.py", folder)
    exact = guide["exact_sums"][0]
    series = [("default_sums", ORANGE, "default", -0.2), ("exact_sums", BLUE, "reproducible mode", 0.2)]
    for sums, color, label, width in series:
        counts = Counter((value - exact) * 1e6 for value in guide[sums])
        plt.bar(list(counts), list(counts.values()), width=width, align="edge", color=color, label=label)
    save("sum-orders.svg", "distance from the correctly rounded sum, in millionths", "orders, out of 200")


if __name__ == "__main__":
    plt.rcParams |= {"figure.figsize": (7, 2.6), "svg.fonttype": "none", "svg.hashsalt": "xtensor"}
    plt.rcParams |= {"axes.spines.top": False, "axes.spines.right": False}
    with tempfile.TemporaryDirectory() as name:
        draw_losses(Path(name))
        draw_sums(Path(name))
