"""Compiles each training step for sm_90, with no GPU, and counts its kernels and temporary memory beside JAX's."""

from __future__ import annotations

import re
from typing import Any

import xtensor as xt
from benchmarks import models, peers
from xtensor import _pjrt

TARGET = "sm_90"
STEPS = {
    "MLP": models.mlp,
    "Transformer": models.transformer,
    "LSTM": models.lstm,
    "CNN": models.cnn,
    "Embedding": models.skewed_embedding,
}
# Each column's peer, and its compile options. JAX comes before jax-highest, whose setting stays.
COLUMNS: dict[str, tuple[str, dict[str, object]]] = {
    "jax": ("jax", {}),
    "xtensor-fast": ("xtensor-fast", {}),
    "jax-highest": ("jax-highest", {}),
    "xtensor": ("xtensor", {}),
    "jax-repeatable": ("jax-highest", {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}),
}
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "opt-barrier", "fusion-done"}
_COMPUTATION = re.compile(r"^(ENTRY )?%?([\w.-]+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)


def launches(hlo: str) -> int:
    """In one run, so a loop's body counts once for each trip. A library call counts as one."""
    bodies = {"" if entry else name: body for entry, name, body in _COMPUTATION.findall(hlo)}

    def count(name: str) -> int:
        total = 0
        for op, rest in re.findall(r" = .*? ([a-z][\w-]*)\((.*)", bodies[name]):
            if op == "while":
                (body,), (trips,) = re.findall(r"body=%?([\w.-]+)", rest), re.findall(r'count":\{"n":"(\d+)', rest)
                total += count(body) * int(trips)
            elif op == "call":
                total += count(*re.findall(r"to_apply=%?([\w.-]+)", rest))
            else:
                total += op not in _FREE
        return total

    return count("")


def compiled(column: str, model: Any) -> Any:
    peer_name, options = COLUMNS[column]
    peer = peers.load(peer_name, "cpu")
    trainer: Any = peer.trainer(*model(peer), rate=0.01)
    arguments = (trainer.params, *trainer.batch)
    if peer.library is xt:
        return trainer.update.lower(*arguments, device="cuda").compile(target=TARGET)
    text = trainer.update.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    return _pjrt.compile_offline(text, options, TARGET)


def main() -> None:
    found = {name: [compiled(name, model) for model in STEPS.values()] for name in COLUMNS}
    print(f"| Step | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}")
    for title, *programs in zip(STEPS, *found.values()):
        cells = [f"{launches(each.hlo())}; {each.memory().temp_bytes / 2**20:.1f} MiB" for each in programs]
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
