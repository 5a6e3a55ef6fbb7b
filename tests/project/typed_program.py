"""A user's program for the type checkers. Each line that ends in `# wrong` must be an error, and no other."""

from typing import assert_type

import numpy as np

import xtensor as xt
from xtensor import Tensor


@xt.jit
def scaled(x: Tensor, by: float = 2.0) -> Tensor:
    return x * by


@xt.jit(static_argnames="count")
def halves(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    return x[:count], x[count:]


class Model(xt.nn.Module):
    @xt.jit
    def apply(self, x: Tensor) -> Tensor:
        return xt.nn.relu(x)


def loss(w: Tensor, x: Tensor) -> Tensor:
    return (x @ w).sum()


x = xt.ones((2, 2))
assert_type(xt.tanh(x).mean(axis=0).T.astype(xt.bfloat16).reshape(-1), Tensor)
assert_type(2 * x + np.ones(2) > 0, Tensor)
assert_type((-x == 1) & ~(x != None) | (1 - abs(x) < x[0]), Tensor)  # noqa: E711
assert_type(divmod(x, 2), tuple[Tensor, Tensor])
assert_type(x.dot(x).real.trace().clip(0, 1).nonzero(), tuple[Tensor, ...])
assert_type(x.at[0].add(1), Tensor)
assert_type(xt.float32(1), Tensor)
assert_type(xt.less(x, 1), Tensor)
assert_type(xt.nn.relu(x), Tensor)
assert_type(xt.linalg.inv(x), Tensor)
assert_type(xt.random.normal(xt.random.key(0), (2,), xt.float_), Tensor)
assert_type(scaled(x, by=3), Tensor)
assert_type(halves(x, 1), tuple[Tensor, Tensor])
assert_type(Model().apply(x), Tensor)
assert_type(xt.vmap(loss)(x, x), Tensor)
assert_type(xt.checkpoint(loss)(x, x), Tensor)
assert_type(scaled.lower(x).as_text(), str)
value, gradient = xt.value_and_grad(loss)(x, x=x)

xt.no_such_name(x)  # wrong
xt.nn.rleu(x)  # wrong
x.summ()  # wrong
x.sum(axes=0)  # wrong
print(x + "one")  # wrong
scaled(x, times=3)  # wrong
scaled.lowr(x)  # wrong
halves(x)  # wrong
Model().apply(x, x)  # wrong
xt.jit(loss, static_argnum=0)  # wrong
xt.grad(loss)(x)  # wrong
xt.vmap(loss)(x, y=x)  # wrong
