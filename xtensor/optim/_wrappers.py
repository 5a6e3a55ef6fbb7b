"""Optimizers made from others: chains, clipping, freezing, accumulation and loss scaling."""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import xtensor as xt
from xtensor import tree
from xtensor._core.tensor import Tensor
from xtensor._ops.reductions import squared_magnitude
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError
from xtensor.nn._checks import like, number_within, positive, wide
from xtensor.nn._module import is_buffer
from xtensor.optim._base import Leaves, Optimizer, foreign_state_error, hyperparameter, mask_flags, no_change, optimizer


class AccumulationState(NamedTuple):
    pending: Tensor  # how many gradients are in `total`
    total: Any
    inner: Any


class LossScaleState(NamedTuple):
    scale: Tensor
    finite_steps: Tensor  # since the scale last changed
    skipped: Tensor
    inner: Any


def _require_optimizers(name: str, *given: Any) -> None:
    for item in given:
        if not (hasattr(item, "init") and hasattr(item, "update")):
            raise ArgumentError(f"[{name}] Expected an optimizer, such as optim.adam(1e-3), but got {item!r}.")


def chain(*optimizers: Optimizer) -> Optimizer:
    """Passes the gradients through each in turn. The state is a tuple of theirs."""
    _require_optimizers("chain", *optimizers)

    def update(grads: Any, states: Any, params: Any) -> tuple[Any, Any]:
        if len(states) != len(optimizers):
            raise foreign_state_error("chain")
        new_states = []
        for link, state in zip(optimizers, states):
            grads, state = link.update(grads, state, params)
            new_states.append(state)
        return grads, tuple(new_states)

    return optimizer("chain", tuple, lambda params: tuple([link.init(params) for link in optimizers]), update)


def global_norm(grads: Any) -> Tensor:
    """The Euclidean norm of all trained leaves together, in at least float32, without overflow or underflow."""
    return _norm(Leaves("global_norm", grads).trained)


@fused()
def _norm(leaves: list[Tensor]) -> Tensor:
    leaves = [wide(x) for x in leaves if x.size]
    if not leaves:
        return xt.zeros(())

    def norm_in(unit: Any) -> Tensor:
        return xt.sqrt(xt.sum(xt.stack([xt.sum(squared_magnitude(x * unit)) for x in leaves]))) / unit

    plain = norm_in(1)
    # Squares leave the dtype's range long before the norm does. That is rare, so only then is there a second pass.
    info = xt.finfo(plain.dtype)
    shift = float(info.smallest_normal) ** 0.75
    small = plain < float(info.smallest_normal / info.eps) ** 0.5
    unit = xt.where(small, xt.full_like(plain, 1 / shift), shift)
    return xt.cond(small | xt.isinf(plain), lambda: norm_in(unit), lambda: plain)


def clip_by_global_norm(max_norm: Any) -> Optimizer:
    """Scales all gradients by one factor, so that their `global_norm` is at most `max_norm`. Chain it first."""
    name = "clip_by_global_norm"
    limit = hyperparameter(name, "max_norm", max_norm)

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        leaves = Leaves(name, grads)
        norm = _norm(leaves.trained)
        # Two factors, since their product may underflow.
        to_unit, to_limit = (xt.where(norm <= limit, 1, factor) for factor in (1 / norm, limit * xt.ones_like(norm)))
        return leaves.updates([like(x * to_unit * to_limit, x) for x in map(wide, leaves.trained)]), state

    return optimizer(name, tuple, lambda params: (), update)


def freeze(inner: Optimizer, frozen: Any) -> Optimizer:
    """Hides the parameters where `frozen` is True from `inner`: they get no update, no decay and no moments.

    `frozen` is a tree of bools, in which one may stand for a whole branch, or a function that makes such a tree from
    the parameters. Under `jit`, their gradients are never computed.
    """
    _require_optimizers("freeze", inner)

    def hidden(model: Any, flags: list[bool]) -> Any:
        leaves, structure = tree.flatten(model, is_buffer)
        return structure.unflatten([no_change(x) if flag else x for x, flag in zip(leaves, flags, strict=True)])

    def init(params: Any) -> Any:
        return inner.init(hidden(params, mask_flags("freeze", frozen, params)))

    def update(grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
        flags = mask_flags("freeze", frozen, grads)
        return inner.update(hidden(grads, flags), state, None if params is None else hidden(params, flags))

    return optimizer("freeze", object, init, update)


def _update_if(condition: Tensor, inner: Optimizer, grads: Any, state: Any, params: Any) -> tuple[Any, Any]:
    """A step of `inner`, or else one that changes no bit of the parameters or the state."""
    updates, new_state = inner.update(grads, state, params)

    def kept(update: Tensor) -> Tensor:
        # Adding +0 would turn a parameter of -0 into +0.
        return update if update.dtype is xt.float0 else xt.where(condition, update, -xt.zeros((), update.dtype))

    return tree.map(kept, updates), tree.map(lambda new, old: xt.where(condition, new, old), new_state, state)


def accumulate(inner: Optimizer, every: int) -> Optimizer:
    """Takes one step of `inner` for each `every` gradients, on their mean. The updates in between are zero."""
    name = "accumulate"
    _require_optimizers(name, inner)
    every = positive(name, "every", every)

    def init(params: Any) -> AccumulationState:
        return AccumulationState(xt.zeros((), xt.int32), Leaves(name, params).zeros(), inner.init(params))

    def update(grads: Any, state: AccumulationState, params: Any) -> tuple[Any, AccumulationState]:
        leaves, due = Leaves(name, grads), state.pending + 1 >= every
        totals = [like(total + g, total) for total, g in zip(leaves.matching(state.total), leaves.trained)]
        mean = leaves.updates([total / every for total in totals])
        updates, inner_state = _update_if(due, inner, mean, state.inner, params)
        pending, *totals = [xt.where(due, 0, x) for x in (state.pending + 1, *totals)]
        return updates, AccumulationState(pending, leaves.tree_of(totals), inner_state)

    return optimizer(name, AccumulationState, init, update)


def loss_scaling(inner: Optimizer, initial_scale: float = 2.0**16, growth_interval: int = 2000) -> Optimizer:
    """Dynamic loss scaling for float16. Multiply the loss by `state.scale`; `update` divides the gradients by it.

    If a gradient is not finite, the step is skipped, `state.skipped` counts it, and the scale halves. It doubles
    after `growth_interval` finite steps in a row. The scale stays within float32's normal range.
    """
    name = "loss_scaling"
    _require_optimizers(name, inner)
    interval = positive(name, "growth_interval", growth_interval)
    lowest, highest = 2.0**-126, 2.0**127
    if number_within(name, "initial_scale", initial_scale, highest) < lowest:
        raise ArgumentError(f"[{name}] initial_scale must be above 0, not {initial_scale}.")

    def init(params: Any) -> LossScaleState:
        counters = xt.zeros((), xt.int32), xt.zeros((), xt.int32)
        return LossScaleState(xt.full((), float(initial_scale), xt.float32), *counters, inner.init(params))

    def update(grads: Any, state: LossScaleState, params: Any) -> tuple[Any, LossScaleState]:
        leaves = Leaves(name, grads)
        unscaled = [x * (1 / like(state.scale, xt.real(x))) for x in map(wide, leaves.trained)]
        finite = functools.reduce(operator.and_, [xt.all(xt.isfinite(x)) for x in unscaled], xt.asarray(True))
        updates, inner_state = _update_if(finite, inner, leaves.updates(unscaled), state.inner, params)
        streak = xt.where(finite, state.finite_steps + 1, 0)
        grows = streak >= interval
        scale = xt.clip(state.scale * xt.where(finite, xt.where(grows, 2, 1), 0.5), lowest, highest)
        return updates, LossScaleState(scale, xt.where(grows, 0, streak), state.skipped + ~finite, inner_state)

    return optimizer(name, LossScaleState, init, update)
