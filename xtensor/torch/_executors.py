"""The ways to run a piece's program. Each returns only when its results are ready and its checks have passed."""

from __future__ import annotations

import functools
from collections.abc import Callable

import xtensor as xt
from xtensor import Tensor
from xtensor._compare.choice import side_for
from xtensor._core.state import local
from xtensor._sides.subject import Subject
from xtensor.torch._programs import PieceProgram

Execute = Callable[[PieceProgram, list[Tensor]], list[Tensor]]


def run_directly(program: PieceProgram, operands: list[Tensor]) -> list[Tensor]:
    with xt.uninterrupted():  # the program reads PyTorch's memory, which an exception would free
        results = program.function(*operands)
        for result in results if program.piece.is_eager else results[:1]:
            result.block_until_ready()
    return results


@functools.cache
def on_simulator(name: str) -> Execute:
    def simulate(program: PieceProgram, operands: list[Tensor]) -> list[Tensor]:
        results = run_directly(program, operands)  # the simulator runs no checks, and no op whose shape depends on data
        if program.piece.is_eager or not results:
            return results
        subject = Subject("xtensor.torch", program.function, operands, local.state.settings.policy)
        return [xt.asarray(x, device=program.device) for x in side_for(name).run(subject.graph, subject.arguments)]

    return simulate
