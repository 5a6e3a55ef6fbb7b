"""Each rule says whether a node's operands, parameters and results fit together. Both IRs use them.

A traced operand may still await its conversion, so most rules here speak of shapes alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape
from lowering.ir.graph import Node, Var

TypeRule = Callable[[Node[Any]], bool]
# A parameter of a product: some axes of its left operand, and the matching axes of its right operand.
AxesOfEach = tuple[Shape, ...]

NO_SHAPE = (-1,)  # what a shape function gives for operands that do not fit together; no result has this shape


def alike(first: Sequence[Var], second: Sequence[Var]) -> bool:
    """Whether the shapes and dtypes match. Weakness does not count, since a device knows nothing of it."""
    return [var.type.mlir for var in first] == [var.type.mlir for var in second]


def giving(shape_of: Callable[..., Sequence[int]]) -> TypeRule:
    """The rule of an op whose result has the shape `shape_of(*operand_shapes, **params)`."""

    def rule(node: Node[Any]) -> bool:
        shape = shape_of(*[var.type.shape for var in node.inputs], **node.instruction.params)
        return tuple(shape) == node.outputs[0].type.shape

    return rule


@giving
def keeps_shape(x: Shape, *_: Shape, **__: object) -> Shape:
    return x


@giving
def broadcasts(*shapes: Shape, **_: object) -> Shape:
    return np.broadcast_shapes(*shapes) if len(set(shapes)) > 1 else shapes[0]


@giving
def transposes(x: Shape, axes: Shape) -> list[int]:
    return [x[axis] for axis in axes]


@giving
def reduces(x: Shape, *_: Shape, axes: Shape, **__: object) -> list[int]:
    return _lengths_except(x, axes)


@giving
def slices(x: Shape, starts: Shape, stops: Shape, steps: Shape) -> list[int]:
    windows = map(slice, starts, stops, steps)
    return [len(range(length)[window]) for length, window in zip(x, windows)]


@giving
def contracts(x: Shape, y: Shape, contract: AxesOfEach, batch: AxesOfEach, **_: object) -> Sequence[int]:
    for x_axes, y_axes in (contract, batch):
        if [x[axis] for axis in x_axes] != [y[axis] for axis in y_axes]:
            return NO_SHAPE
    batched = [x[axis] for axis in batch[0]]
    x_free = _lengths_except(x, contract[0] + batch[0])
    y_free = _lengths_except(y, contract[1] + batch[1])
    return batched + x_free + y_free


@giving
def concatenates(*parts: Shape, axis: int) -> list[int]:
    surroundings = {(part[:axis], part[axis + 1 :]) for part in parts}
    ((before, after),) = surroundings  # raises ValueError unless the parts agree on every other axis
    return [*before, sum(part[axis] for part in parts), *after]


def _lengths_except(shape: Shape, axes: Shape) -> list[int]:
    return [length for axis, length in enumerate(shape) if axis not in axes]


def stretches(node: Node[Any]) -> bool:
    """The rule of a broadcast. `axes` says where each axis of the operand goes, and by default they go last.

    The axes keep their order, and each has either the result's length or length 1.
    """
    x = node.inputs[0].type.shape
    result = node.outputs[0].type.shape
    trailing = range(len(result) - len(x), len(result))
    axes = node.instruction.params.get("axes", trailing)
    if list(axes) != sorted(axes):
        return False
    return all(length in (1, result[axis]) for length, axis in zip(x, axes, strict=True))


def passes_on(node: Node[Any]) -> bool:
    """The results have the types of the leading operands."""
    return alike(node.inputs[: len(node.outputs)], node.outputs)


def calls(node: Node[Any], skipped: int = 0) -> bool:
    """Each subgraph takes the operands after the first `skipped`, and gives the results."""
    arguments = node.inputs[skipped:]
    graphs = node.instruction.subgraphs
    return all(alike(arguments, graph.inputs) and alike(graph.outputs, node.outputs) for graph in graphs)


def branches(node: Node[Any]) -> bool:
    return node.inputs[0].type.mlir == "tensor<i32>" and calls(node, skipped=1)


def gives_flag(outputs: Sequence[Var]) -> bool:
    """Whether `outputs` is a single scalar bool."""
    if len(outputs) != 1:
        return False
    return outputs[0].type.shape == () and outputs[0].type.dtype is dtypes.bool_


def loops(node: Node[Any]) -> bool:
    condition, body = node.instruction.subgraphs
    carry = node.inputs[len(node.inputs) - len(node.outputs) :]
    return (
        alike(node.inputs, condition.inputs)
        and alike(node.inputs, body.inputs)
        and alike(carry, node.outputs)
        and alike(body.outputs, node.outputs)
        and gives_flag(condition.outputs)
    )


def scans(node: Node[Any]) -> bool:
    (body,) = node.instruction.subgraphs
    groups = node.instruction.groups
    length = node.instruction.params["length"]

    def stacked(variables: Sequence[Var], start: int) -> list[Var]:
        """`variables`, with a leading axis of the scan's length on each from `start` on."""
        stacks = [Var(row.type.with_shape((length, *row.type.shape))) for row in variables[start:]]
        return [*variables[:start], *stacks]

    return (
        len(node.inputs) == sum(groups)
        and alike(node.inputs, stacked(body.inputs, groups.first_sliced))
        and alike(node.outputs, stacked(body.outputs, groups.carried))
        and alike(node.inputs[groups.carry_span], node.outputs[: groups.carried])
    )
