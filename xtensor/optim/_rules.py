"""SGD and Adam, step for step as PyTorch takes them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import xtensor as xt
from lowering import dtypes
from xtensor._core.tensor import Tensor
from xtensor._ops.arithmetic import complex_op
from xtensor.errors import ArgumentError
from xtensor.nn._checks import like, wide
from xtensor.optim._base import Leaves, Optimizer, hyperparameter, is_zero, mask_flags, optimizer


class SGDState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    velocity: Any


class AdamState(NamedTuple):
    count: Tensor  # type: ignore[assignment]
    mu: Any
    nu: Any


class _Common:
    """The learning rate and the weight decay, which every rule has."""

    def __init__(self, name: str, learning_rate: Any, weight_decay: Any, mask: Any) -> None:
        self.name = name
        self.rate = learning_rate if callable(learning_rate) else hyperparameter(name, "learning_rate", learning_rate)
        self.decay = hyperparameter(name, "weight_decay", weight_decay)
        self.mask = mask
        if mask is not None and is_zero(self.decay) and name != "adamw":
            raise ArgumentError(
                f"[{name}] mask= chooses the parameters that decay, but weight_decay is 0. To keep parameters from "
                "training, use optim.freeze(optimizer, frozen)."
            )

    def rate_at(self, count: Tensor) -> Any:
        return self.rate(count) if callable(self.rate) else self.rate

    def gradients(self, grads: Leaves) -> list[Tensor]:
        """`xt.grad` gives the conjugate of the direction of steepest ascent."""
        return [xt.conj(wide(g)) for g in grads.trained]

    def plus_decay(self, values: list[Tensor], grads: Leaves, params: Any, factor: Any = 1) -> list[Tensor]:
        if is_zero(self.decay):
            return values
        if params is None:
            raise ArgumentError(f"[{self.name}] Weight decay needs the parameters. Call update(grads, state, params).")
        decays, factor = mask_flags(self.name, True if self.mask is None else self.mask, params), factor * self.decay
        return [
            like(x + factor * wide(p), x) if decays[n] else x
            for x, p, n in zip(values, grads.matching(params, "The parameters"), grads.positions)
        ]


def sgd(
    learning_rate: Any, momentum: Any = 0.0, nesterov: bool = False, *, weight_decay: Any = 0.0, mask: Any = None
) -> Optimizer:
    """Gradient descent. `learning_rate` is a number, or a function of the count of earlier steps.

    `weight_decay * param` is added to the gradient wherever `mask` is True. A mask is a tree of bools, in which
    one may stand for a whole branch, or a function that makes such a tree from the parameters.
    """
    common = _Common("sgd", learning_rate, weight_decay, mask)
    momentum = hyperparameter("sgd", "momentum", 0 if momentum is None else momentum)
    if nesterov and is_zero(momentum):
        raise ArgumentError("[sgd] nesterov=True needs a momentum above 0.")

    def init(params: Any) -> SGDState:
        return SGDState(xt.zeros((), xt.int32), None if is_zero(momentum) else Leaves("sgd", params).zeros())

    def update(grads: Any, state: SGDState, params: Any) -> tuple[Any, SGDState]:
        leaves, velocity = Leaves("sgd", grads), None
        steps = common.plus_decay(common.gradients(leaves), leaves, params)
        if not is_zero(momentum):
            moving = [like(momentum * v + g, v) for v, g in zip(leaves.matching(state.velocity), steps)]
            steps = [g + momentum * v for g, v in zip(steps, moving)] if nesterov else moving
            velocity = leaves.tree_of(moving)
        rate = -common.rate_at(state.count)
        return leaves.updates([like(rate * step, step) for step in steps]), SGDState(state.count + 1, velocity)

    return optimizer("sgd", SGDState, init, update)


def adam(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8, *, weight_decay: Any = 0.0, mask: Any = None
) -> Optimizer:
    """Adam, with moments of at least float32. `learning_rate`, `weight_decay` and `mask` are those of `sgd`."""
    return _adam(_Common("adam", learning_rate, weight_decay, mask), b1, b2, eps, decoupled=False)


def adamw(
    learning_rate: Any, b1: Any = 0.9, b2: Any = 0.999, eps: Any = 1e-8, *, weight_decay: Any = 0.01, mask: Any = None
) -> Optimizer:
    """Adam that also shrinks each parameter where `mask` is True, by `learning_rate * weight_decay` a step."""
    return _adam(_Common("adamw", learning_rate, weight_decay, mask), b1, b2, eps, decoupled=True)


def _by_parts(function: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """A complex parameter is a pair of real ones."""
    if operands[0].dtype.kind != "c":
        return function(*operands)
    return complex_op(function(*map(xt.real, operands)), function(*map(xt.imag, operands)))


def _adam(common: _Common, b1: Any, b2: Any, eps: Any, decoupled: bool) -> Optimizer:
    name = common.name
    b1, b2, eps = hyperparameter(name, "b1", b1, 1), hyperparameter(name, "b2", b2, 1), hyperparameter(name, "eps", eps)

    def init(params: Any) -> AdamState:
        leaves = Leaves(name, params)
        return AdamState(xt.zeros((), xt.int32), leaves.zeros(), leaves.zeros())

    def update(grads: Any, state: AdamState, params: Any) -> tuple[Any, AdamState]:
        leaves, count, rate = Leaves(name, grads), state.count + 1, -common.rate_at(state.count)

        @functools.cache
        def corrections(dtype: dtypes.DType) -> tuple[Tensor, Tensor]:
            # In float32, 1 - 0.999**t would lose three digits.
            first, second = (-xt.expm1(xt.astype(count, dtype) * xt.log(b)) for b in (b1, b2))
            return like(rate / first, first), like(1 / xt.sqrt(second), second)

        def step(m: Tensor, v: Tensor) -> Tensor:
            size, unbias = corrections(m.dtype)
            root = xt.where(v == 0, 0, xt.sqrt(v))  # which has a finite derivative at 0
            return size * m / (root * unbias + eps)

        gradients = common.gradients(leaves)
        if not decoupled:
            gradients = common.plus_decay(gradients, leaves, params)
        mu, nu = leaves.matching(state.mu), leaves.matching(state.nu)
        mu = [like(b1 * m + (1 - b1) * g, m) for m, g in zip(mu, gradients)]
        nu = [like(b2 * v + _by_parts(lambda x: (1 - b2) * x * x, g), v) for v, g in zip(nu, gradients)]
        steps = [_by_parts(step, m, v) for m, v in zip(mu, nu)]
        if decoupled:
            steps = common.plus_decay(steps, leaves, params, rate)
        return leaves.updates(steps), AdamState(count, leaves.tree_of(mu), leaves.tree_of(nu))

    return optimizer(name, AdamState, init, update)
