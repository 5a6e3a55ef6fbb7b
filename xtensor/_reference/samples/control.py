"""Samples of the ops that hold graphs."""

from __future__ import annotations

from typing import Any

import xtensor as xt
from xtensor._reference.samples.sample import Sample


@xt.custom_jvp
def _cube(x: xt.Tensor) -> xt.Tensor:
    return x * x * x


_cube.defjvps(lambda tangent, _, x: 3 * x * x * tangent)


def _scan(x: xt.Tensor, rows: xt.Tensor) -> tuple[xt.Tensor, xt.Tensor]:
    return xt.scan(lambda carry, row: (carry * row + x, carry - row), x, rows)


def _while(x: xt.Tensor, y: xt.Tensor) -> xt.Tensor:
    steps = xt.where(xt.real(y[0]) > 0, 3, 1)

    def body(state: tuple[Any, xt.Tensor]) -> tuple[Any, xt.Tensor]:
        count, value = state
        return count + 1, value * y + x

    _, result = xt.while_loop(lambda state: state[0] < steps, body, (0, x), max_steps=4)
    return result


_PAIR = ((3,), (3,))

SAMPLES = [
    Sample("jit", lambda x, y: xt.jit(lambda a: (a * y, a + y))(x), _PAIR, "iufc"),
    Sample("checkpoint", lambda x, y: xt.checkpoint(lambda a: a * y * a)(x), _PAIR, "iufc"),
    Sample("custom_jvp", _cube, ((3,),), "fc"),
    Sample("cond", lambda x, y: xt.cond(xt.real(x[0]) > 0, lambda a: a * y, lambda a: a * a - y, x), _PAIR, "iufc"),
    Sample("scan", _scan, ((2,), (3, 2)), "iufc"),
    Sample("while_loop", _while, _PAIR, "iufc"),
]
