"""What an optimizer is, and the walk over the leaves that it trains."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import xtensor as xt
from lowering import dtypes
from xtensor import tree
from xtensor._core.operands import as_tensor
from xtensor._core.tensor import Tensor
from xtensor._ops.primitives import cast
from xtensor._ops.promote import settled
from xtensor._transforms.jit import fused
from xtensor.errors import ArgumentError, DTypeError, ShapeError
from xtensor.nn._module import Module, is_buffer


class Optimizer(NamedTuple):
    """`init(params)` gives a state, which is a pytree. `update(grads, state, params)` gives `(updates, state)`."""

    init: Callable[[Any], Any]
    update: Callable[..., tuple[Any, Any]]


def optimizer(name: str, kind: type, init: Callable[[Any], Any], update: Callable[..., tuple[Any, Any]]) -> Optimizer:
    """Adds the checks for tied weights and for a state of the right `kind`, and makes an eager update one program."""
    fused_update = fused()(update)

    def checked_init(params: Any) -> Any:
        _refuse_ties(name, params)
        return init(params)

    def checked_update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not isinstance(state, kind):
            raise foreign_state_error(name)
        return fused_update(grads, state, params)

    return Optimizer(checked_init, checked_update)


def foreign_state_error(name: str) -> ArgumentError:
    return ArgumentError(
        f"[{name}] The state is another optimizer's, or no state. Call update(grads, state, params) with what this "
        "optimizer's init or update gave."
    )


def _refuse_ties(name: str, params: Any) -> None:
    seen: dict[int, Any] = {}
    for path, leaf in tree.flatten_with_path(params, is_buffer)[0]:
        if isinstance(leaf, Tensor | np.ndarray) and xt.issubdtype(leaf.dtype, xt.inexact):
            first = seen.setdefault(id(leaf._value if isinstance(leaf, Tensor) else leaf), path)
            if first is not path:
                raise ArgumentError(
                    f"[{name}] One tensor is at both {tree.keystr(first)} and {tree.keystr(path)}, and training would "
                    "silently pull the two apart. To tie them, store it once and use it twice. Otherwise make each "
                    "on its own."
                )


class Leaves:
    """The leaves of a tree that are trained: those that are floating or complex, and not inside a Buffer."""

    def __init__(self, name: str, model: Any) -> None:
        self.name = name
        self.model = model
        self.all, self.structure = tree.flatten(model, is_buffer)
        tensors = {n: as_tensor(leaf, name) for n, leaf in enumerate(self.all) if not is_buffer(leaf)}
        self.positions = [n for n, x in tensors.items() if x.dtype.kind in "fc"]
        self.trained = [settled(tensors[n]) for n in self.positions]

    def matching(self, other: Any, what: str = "The state") -> list[Tensor]:
        """What another tree of the same structure holds at the trained leaves."""
        try:
            leaves = self.structure.flatten_up_to(other)
        except ValueError as problem:
            raise ArgumentError(
                f"[{self.name}] {what} must have the structure of the gradients, static attributes included. "
                f"{str(problem)[:300]}"
            ) from None
        found = []
        for n, own in zip(self.positions, self.trained):
            leaf = None if leaves[n] is None else settled(as_tensor(leaves[n], self.name))
            if leaf is None or leaf.shape != own.shape:
                held = "nothing" if leaf is None else f"shape {leaf.shape}"
                raise ShapeError(
                    f"[{self.name}] {what} must match the gradients, but at {self.path(n)} there is {held} for a "
                    f"gradient of shape {own.shape}. Pass init and update the same parameters."
                )
            found.append(leaf)
        return found

    def path(self, position: int) -> str:
        return tree.keystr(tree.flatten_with_path(self.model, is_buffer)[0][position][0]) or "the root"

    def tree_of(self, values: Sequence[Any], otherwise: Callable[[Any], Any] = lambda _: None) -> Any:
        """A tree with `values` at the trained leaves, and `otherwise(leaf)` at the rest."""
        placed = dict(zip(self.positions, values, strict=True))
        return self.structure.unflatten([placed[n] if n in placed else otherwise(x) for n, x in enumerate(self.all)])

    def updates(self, values: Sequence[Tensor]) -> Any:
        """Like `tree_of`, with float0 for what does not change."""
        return self.tree_of(values, no_change)

    def zeros(self) -> Any:
        """A tree of moments: zeros of at least float32 for the trained leaves, and None for the rest."""
        return self.tree_of([xt.zeros_like(x, x.dtype.accumulator) for x in self.trained])


def no_change(node: Any) -> Any:
    return tree.map(lambda x: xt.zeros(xt.shape(x), xt.float0), node)


def mask_flags(name: str, mask: Any, params: Any) -> list[bool]:
    """One bool for each leaf or Buffer of `params`, from a prefix tree of bools or a function that makes one."""
    if callable(mask) and not isinstance(mask, Module):
        mask = mask(params)
    flags, structure = tree.flatten(mask, is_buffer)
    try:
        branches = structure.flatten_up_to(params)
    except ValueError as problem:
        raise ArgumentError(f"[{name}] The mask must have the parameters' structure. {str(problem)[:300]}") from None
    found = []
    for flag, branch in zip(flags, branches):
        if not is_buffer(flag) and not isinstance(flag, bool | np.bool_):
            raise ArgumentError(f"[{name}] The leaves of a mask are True or False, but one is a {type(flag).__name__}.")
        found += [not is_buffer(flag) and bool(flag)] * len(tree.leaves(branch, is_buffer))
    return found


def hyperparameter(name: str, what: str, value: Any, below: float = math.inf) -> Any:
    """A Python number in `[0, below)`, or a 0-d tensor, which may be traced."""
    if isinstance(value, Tensor) and not value.ndim:
        return value
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        raise ArgumentError(f"[{name}] {what} must be a number, at least 0 and below {below}, not {value!r}.")
    return float(value)


def is_zero(value: Any) -> bool:
    return not isinstance(value, Tensor) and value == 0


def apply_updates(params: Any, updates: Any) -> Any:
    """`params + updates`, rounded once to each parameter's dtype. Buffers and float0 updates change nothing."""
    return _apply_updates(params, updates)


@fused()
def _apply_updates(params: Any, updates: Any) -> Any:
    def updated(path: Any, param: Any, update: Any) -> Any:
        if is_buffer(param) or update is None:
            return param
        param, update = settled(as_tensor(param, "apply_updates")), as_tensor(update, "apply_updates")
        if update.dtype is dtypes.float0:
            return param
        if update.shape != param.shape:
            raise ShapeError(
                f"[apply_updates] The parameter {tree.keystr(path)} has shape {param.shape}, but its update has "
                f"{update.shape}."
            )
        if param.dtype.kind not in ("c" if update.dtype.kind == "c" else "fc"):
            raise DTypeError(
                f"[apply_updates] The {param.dtype} parameter {tree.keystr(path)} cannot take a {update.dtype} "
                "update. Make the parameter a float, or the update float0."
            )
        return cast(param + update, param._value.type.element)

    return tree.map_with_path(updated, params, updates, is_leaf=is_buffer)
