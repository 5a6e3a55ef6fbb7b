"""Compiles each training step for sm_90, with no GPU, and counts its kernels and temporary memory beside JAX's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import xtensor as xt
from benchmarks import models, peers
from xtensor._pjrt import cuda_schedule

TARGET = "sm_90"
STEPS = {
    "MLP": models.mlp,
    "Transformer": models.transformer,
    "LSTM": models.lstm,
    "CNN": models.cnn,
    "Embedding": models.skewed_embedding,
    "GPT-2": models.gpt2,
}
# Each column's peer, and its compile options. JAX comes before jax-highest, whose setting stays.
COLUMNS: dict[str, tuple[str, dict[str, object]]] = {
    "jax": ("jax", {}),
    "xtensor-fast": ("xtensor-fast", {}),
    "jax-highest": ("jax-highest", {}),
    "xtensor": ("xtensor", {}),
    "jax-repeatable": ("jax-highest", {"xla_gpu_deterministic_ops": True, "xla_gpu_enable_triton_gemm": False}),
}


class Cost(NamedTuple):
    launches: int
    temp_bytes: int

    def __str__(self) -> str:
        return f"{self.launches}; {self.temp_bytes / 2**20:.1f} MiB"


def cost(text: str, options: Mapping[str, object]) -> Cost:
    """Counts what XLA's runtime would launch, since one HLO instruction, such as a sort, can be several kernels."""
    schedule = cuda_schedule.schedule_of(text, options, TARGET)
    return Cost(_launches(schedule, schedule.module.entry), schedule.temp_bytes)


def _launches(schedule: cuda_schedule.LaunchSchedule, computation: str) -> int:
    """A copy or a library call counts as one. A loop's body counts for each trip; its condition is never run."""
    total = 0
    for instruction in schedule.module[computation].instructions:
        if instruction.opcode == "conditional":
            raise ValueError("Branches are not counted.")
        if instruction.opcode == "while":
            trips = int(instruction.config["known_trip_count"]["n"])
            total += trips * _launches(schedule, *instruction.called("body"))
        else:
            total += len(schedule.thunks.get(instruction.name, ()))
            if instruction.opcode in ("fusion", "async-start"):  # a thunk that wraps others is named for what it holds
                total += _launches(schedule, *instruction.called("calls"))
    return total


def lowered(column: str, model: Any) -> tuple[str, Mapping[str, object]]:
    """The step's StableHLO and its compile options."""
    peer_name, options = COLUMNS[column]
    peer = peers.load(peer_name, "cpu")
    trainer: Any = peer.trainer(*model(peer), rate=0.01)
    arguments = (trainer.params, *trainer.batch)
    if peer.library is xt:
        lowering = trainer.update.lower(*arguments, device="cuda")._lowering
        return lowering.text, lowering.options
    return trainer.update.trace(*arguments).lower(lowering_platforms=("cuda",)).as_text(), options


def main() -> None:
    found = {name: [cost(*lowered(name, model)) for model in STEPS.values()] for name in COLUMNS}
    print(f"| Step | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}")
    for title, *costs in zip(STEPS, *found.values()):
        print(f"| {title} | {' | '.join(map(str, costs))} |")


if __name__ == "__main__":
    main()
