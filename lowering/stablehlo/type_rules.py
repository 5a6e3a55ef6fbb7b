"""The type rules that only StableHLO's ops have. Here nothing is promoted or broadcast implicitly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from lowering import dtypes
from lowering.dtypes import DType, Shape
from lowering.ir.graph import Node, Var
from lowering.ir.type_rules import NO_SHAPE, TypeRule, alike, gives_flag, giving, reduces


def _share_a_dtype(*variables: Var) -> bool:
    return len({id(var.type.dtype) for var in variables}) == 1


def of_one_dtype(shapes: TypeRule, count: int | None = None) -> TypeRule:
    """`shapes` holds, the first `count` operands have the result's dtype, and any others are integers."""

    def rule(node: Node[Any]) -> bool:
        data = node.inputs[:count]
        indices = node.inputs[len(data) :]
        if not _share_a_dtype(node.outputs[0], *data):
            return False
        return all(var.type.dtype.kind in "iu" for var in indices) and shapes(node)

    return rule


def fed_one_dtype(shapes: TypeRule) -> TypeRule:
    """`shapes` holds, and the operands share a dtype, which the result need not have."""
    return lambda node: _share_a_dtype(*node.inputs) and shapes(node)


def same_type(node: Node[Any]) -> bool:
    mlir = node.outputs[0].type.mlir
    return all(var.type.mlir == mlir for var in node.inputs)


def maps_elements(dtypes_fit: Callable[[DType, DType], bool]) -> TypeRule:
    """The operands have one type, the result has their shape, and `dtypes_fit(operand, result)` holds."""

    def rule(node: Node[Any]) -> bool:
        x = node.inputs[0].type
        result = node.outputs[0].type
        fits = x.shape == result.shape and dtypes_fit(x.dtype, result.dtype)
        return fits and all(var.type.mlir == x.mlir for var in node.inputs)

    return rule


compares = maps_elements(lambda x, result: result is dtypes.bool_)
converts = maps_elements(lambda x, result: True)
bitcasts = maps_elements(lambda x, result: result.bits == x.bits)
takes_component = maps_elements(lambda x, result: result is x.component)
makes_complex = maps_elements(lambda x, result: result is dtypes.complex_of(x))


@giving
def reads_window(x: Shape, *starts: Shape, sizes: Shape) -> list[int]:
    """There is a start for each axis, and the window fits inside `x`."""
    return [min(length, size) for length, size, _ in zip(x, sizes, starts, strict=True)]


@giving
def writes_window(x: Shape, update: Shape, *starts: Shape) -> list[int]:
    """There is a start for each axis, and the update fits inside `x`."""
    return [max(length, size) for length, size, _ in zip(x, update, starts, strict=True)]


@giving
def pads(x: Shape, _: Shape, low: Shape, high: Shape, interior: Shape) -> Sequence[int]:
    """No width is negative. The passes rely on that, and some of XLA's emitters do too."""
    if any(width < 0 for width in (*low, *high)):
        return NO_SHAPE
    spread = [length + max(length - 1, 0) * gap for length, gap in zip(x, interior)]
    return [before + length + after for before, length, after in zip(low, spread, high)]


def has_no_operands(node: Node[Any]) -> bool:
    return not node.inputs


def reshapes(node: Node[Any]) -> bool:
    return node.inputs[0].type.size == node.outputs[0].type.size


def selects(node: Node[Any]) -> bool:
    condition = node.inputs[0].type
    result = node.outputs[0]
    return (
        condition.dtype is dtypes.bool_
        and condition.shape == result.type.shape
        and alike(node.inputs[1:], [result, result])
    )


def _window(x: Shape, axes: Shape, batch: int) -> list[int]:
    """The lengths of the axes that a gather or a scatter neither indexes nor batches."""
    return [length for axis, length in enumerate(x) if axis >= batch and axis not in axes]


@giving
def gathers(x: Shape, indices: Shape, axes: Shape, batch: int, kept: Shape, index_axis: int) -> Sequence[int]:
    shape = list(indices[:index_axis])
    for position, length in zip(kept, _window(x, axes, batch), strict=True):
        shape.insert(position, length)
    if x[:batch] != indices[:batch] or math.prod(indices[index_axis:]) != len(axes):
        return NO_SHAPE
    return shape


def scatters(node: Node[Any]) -> bool:
    x, positions, updates = (var.type for var in node.inputs)
    params = node.instruction.params
    window = _window(x.shape, params["axes"], params["batch"])
    fits = updates.shape == (*positions.shape[:-1], *window) and updates.dtype is x.dtype
    return fits and alike(node.inputs[:1], node.outputs)


def sorts(node: Node[Any]) -> bool:
    return alike(node.inputs, node.outputs) and gives_flag(node.instruction.subgraphs[0].outputs)


def keeps_rank(node: Node[Any]) -> bool:
    return all(var.type.ndim == node.outputs[0].type.ndim for var in node.inputs)


def reduces_each(node: Node[Any]) -> bool:
    initial_values = node.inputs[len(node.outputs) :]
    return reduces(node) and alike(initial_values, node.instruction.subgraphs[0].outputs)


def calls_body(node: Node[Any]) -> bool:
    body = node.instruction.params["body"]
    return alike(node.inputs, body.inputs) and alike(body.outputs, node.outputs)


def foreign(node: Node[Any]) -> bool:
    """Only the callee knows its types, but no device holds float0."""
    return all(var.type.dtype is not dtypes.float0 for var in (*node.inputs, *node.outputs))
