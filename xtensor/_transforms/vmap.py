"""`vmap`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

from lowering.dtypes import Element
from xtensor import tree
from xtensor._core.context import as_library
from xtensor._core.operands import OPERAND_TYPES, as_tensor
from xtensor._core.tensor import Tensor, wrap, wrap_argument
from xtensor._core.values import Value
from xtensor._ops.base import to_axis, to_shape
from xtensor._ops.primitives import broadcast_op, cast, with_axis_moved
from xtensor._pjrt import PyTreeDef
from xtensor._transforms.batch import map_batch
from xtensor._transforms.flat import P, R, call_user, flatten_values, leaf_path, name_of, require_callable, settle
from xtensor.errors import ArgumentError, ShapeError


class _ResultLayout(NamedTuple):
    """What one lane's result says about the stacked result."""

    out_tree: PyTreeDef
    axes: list[int | None]
    elements: list[Element]


def _axis_of_each_leaf(option: str, axes: object, pytree: object) -> list[int | None]:
    """Spreads `axes` over the leaves of `pytree`, of which it is a prefix: one entry stands for a whole subtree."""
    entries, prefix = tree.flatten(axes, lambda node: node is None)
    if not all(entry is None or isinstance(entry, Integral) for entry in entries):
        raise ArgumentError(f"[vmap] {option} holds integers and None, but got {axes!r}.")
    try:
        subtrees = prefix.flatten_up_to(pytree)
    except ValueError:
        raise ArgumentError(
            f"[vmap] {option}={axes!r} does not match {tree.structure(pytree)}. Give one entry for each "
            f"{'positional argument' if option == 'in_axes' else 'result'}, or one for all."
        ) from None
    return [entry for entry, subtree in zip(entries, subtrees) for _ in tree.leaves(subtree)]


def _label(in_tree: PyTreeDef, index: int) -> str:
    """Names a leaf of `(args, kwargs)` for an error."""
    path = leaf_path(in_tree, index)
    if path.startswith("[0]"):
        return "args" + path.removeprefix("[0]")
    return "kwargs" + path.removeprefix("[1]")


def _mapped_size(stacks: Mapping[int, Value], axis_size: int | None, in_tree: PyTreeDef) -> int:
    """Returns the one length of the mapped axes. `stacks` has the mapped leaves by their positions."""
    leaf_of_size = {value.type.shape[0]: n for n, value in stacks.items()}
    sizes = set(leaf_of_size)
    if axis_size is not None:
        sizes.update(to_shape("vmap", axis_size))
    if len(sizes) == 1:
        return sizes.pop()
    found = [f"{_label(in_tree, n)} has {size}" for size, n in leaf_of_size.items()]
    if axis_size is not None:
        found.append(f"axis_size is {axis_size}")
    cause = f"The mapped axes differ in length: {', '.join(found)}" if sizes else "No argument is mapped"
    raise ShapeError(f"[vmap] {cause}. Correct in_axes or axis_size.")


def _leading(leaf: object, axis: int, label: Callable[[], str]) -> Value:
    """Returns the value of a mapped leaf, with its mapped axis first."""
    if not isinstance(leaf, OPERAND_TYPES) or not getattr(leaf, "ndim", 0):
        shown = "has no axes" if isinstance(leaf, OPERAND_TYPES) else f"is a {type(leaf).__name__}"
        raise ShapeError(f"[vmap] {label()} {shown}, so it cannot be mapped. Give it None in in_axes.")
    x = as_tensor(leaf, "vmap")
    return with_axis_moved(x, to_axis("vmap", axis, x.ndim), 0)._value


def vmap(
    fun: Callable[P, R], in_axes: Any = 0, out_axes: Any = 0, axis_name: Any = None, axis_size: int | None = None
) -> Callable[P, R]:
    """Maps `fun` over an axis of its arguments, as one batched program.

    `in_axes` and `out_axes` are an axis, None for what is not mapped, or pytrees of those. Keyword arguments are
    mapped over their first axis. `axis_size` is needed only if no argument is mapped. `axis_name` is accepted
    for JAX's sake; nothing refers to it.

    >>> xt.vmap(xt.dot, in_axes=(0, None))(xt.eye(2), xt.asarray([3.0, 4.0])).tolist()
    [3.0, 4.0]
    """
    require_callable("vmap", fun)
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes

    @functools.wraps(fun, updated=())
    def mapped(*args: object, **kwargs: object) -> Any:
        leaves, in_tree = tree.flatten((args, kwargs))
        axes = _axis_of_each_leaf("in_axes", in_axes, args) + [0] * len(tree.leaves(kwargs))
        stacks = {
            n: _leading(leaf, axis, functools.partial(_label, in_tree, n))
            for n, (leaf, axis) in enumerate(zip(leaves, axes))
            if axis is not None
        }
        size = _mapped_size(stacks, axis_size, in_tree)
        layouts: list[_ResultLayout] = []

        def on_one_lane(*lanes: Value) -> list[Value]:
            replaced = dict(zip(stacks, map(wrap_argument, lanes)))
            lane_args, lane_kwargs = in_tree.unflatten([replaced.get(n, leaf) for n, leaf in enumerate(leaves)])
            result = call_user(fun, *lane_args, **lane_kwargs)
            results, out_tree = flatten_values("vmap", "The result", result)
            results = settle(results)
            elements = [value.type.element for value in results]
            layouts.append(_ResultLayout(out_tree, _axis_of_each_leaf("out_axes", out_axes, result), elements))
            return results

        description = f"vmap({name_of(fun)})"
        results, have_axis = map_batch(on_one_lane, list(stacks.values()), [True] * len(stacks), description)
        (layout,) = layouts
        out_tree = layout.out_tree

        def placed(n: int) -> Tensor:
            x = cast(wrap(results[n]), layout.elements[n])
            axis = layout.axes[n]
            if axis is None:
                if have_axis[n]:
                    raise ArgumentError(
                        f"[vmap] The result{leaf_path(out_tree, n)} differs between lanes, but its out_axes is None."
                    )
                return x
            if not have_axis[n]:
                x = broadcast_op(x, shape=(size, *x.shape))
            return with_axis_moved(x, 0, to_axis("vmap", axis, x.ndim))

        with as_library():
            return out_tree.unflatten([placed(n) for n in range(len(results))])

    return mapped
