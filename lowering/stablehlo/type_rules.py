"""The type rules that only StableHLO's ops have. Here nothing is promoted or broadcast implicitly."""

from __future__ import annotations

import math
from typing import Any

from lowering import dtypes
from lowering.ir.graph import Node
from lowering.ir.type_rules import TypeRule, alike, gives_flag, giving, reduces


def _share_a_dtype(*variables: Any) -> bool:
    return len({id(var.type.dtype) for var in variables}) == 1


def of_one_dtype(shapes: TypeRule, count: int | None = None) -> TypeRule:
    """`shapes` holds, the first `count` operands have the result's dtype, and any others are integers."""

    def rule(node: Node[Any]) -> bool:
        indices = node.inputs[len(node.inputs[:count]) :]
        same = _share_a_dtype(node.outputs[0], *node.inputs[:count])
        return same and all(var.type.dtype.kind in "iu" for var in indices) and shapes(node)

    return rule


def fed_one_dtype(shapes: TypeRule) -> TypeRule:
    return lambda node: _share_a_dtype(*node.inputs) and shapes(node)


def same_type(node: Node[Any]) -> bool:
    mlir = node.outputs[0].type.mlir
    return all(var.type.mlir == mlir for var in node.inputs)


def mapped_to(dtype_of: Any) -> TypeRule:
    """The operands have one type, and the result has their shape and `dtype_of(theirs, its own)`."""

    def rule(node: Node[Any]) -> bool:
        x, result = node.inputs[0].type, node.outputs[0].type
        fits = x.shape == result.shape and result.dtype is dtype_of(x.dtype, result.dtype)
        return fits and all(var.type.mlir == x.mlir for var in node.inputs)

    return rule


compares = mapped_to(lambda *_: dtypes.bool_)
converts = mapped_to(lambda _, result: result)
bitcasts = mapped_to(lambda x, result: x.bits == result.bits and result)
takes_component = mapped_to(lambda x, _: x.component)
makes_complex = mapped_to(lambda x, _: dtypes.complex_of(x))
reads_window = giving(lambda x, *starts, sizes: [min(pair) for *pair, _ in zip(x, sizes, starts, strict=True)])
writes_window = giving(lambda x, update, *starts: [max(pair) for *pair, _ in zip(x, update, starts, strict=True)])


@giving
def pads(x: Any, _: Any, low: Any, high: Any, interior: Any) -> list[int]:
    """No width is negative. The passes rely on that, and some of XLA's emitters do too."""
    shape = [a + n + max(n - 1, 0) * gap + b for n, a, b, gap in zip(x, low, high, interior)]
    return shape if min((0, *low, *high)) == 0 else [-1]


def has_no_operands(node: Node[Any]) -> bool:
    return not node.inputs


def reshapes(node: Node[Any]) -> bool:
    return node.inputs[0].type.size == node.outputs[0].type.size


def selects(node: Node[Any]) -> bool:
    condition, result = node.inputs[0].type, node.outputs[0]
    return (
        condition.dtype is dtypes.bool_
        and condition.shape == result.type.shape
        and alike(node.inputs[1:], [result] * 2)
    )


@giving
def gathers(x: Any, indices: Any, axes: Any, batch: int, kept: Any, index_axis: int) -> list[int]:
    shape, lengths = list(indices[:index_axis]), [n for axis, n in enumerate(x) if axis >= batch and axis not in axes]
    for position, length in zip(kept, lengths, strict=True):
        shape.insert(position, length)
    return shape if x[:batch] == indices[:batch] and math.prod(indices[index_axis:]) == len(axes) else [-1]


def scatters(node: Node[Any]) -> bool:
    (x, positions, updates), params = (var.type for var in node.inputs), node.instruction.params
    window = [n for axis, n in enumerate(x.shape) if axis >= params["batch"] and axis not in params["axes"]]
    fits = updates.shape == (*positions.shape[:-1], *window) and updates.dtype is x.dtype
    return fits and alike(node.inputs[:1], node.outputs)


def sorts(node: Node[Any]) -> bool:
    return alike(node.inputs, node.outputs) and gives_flag(node.instruction.subgraphs[0].outputs)


def keeps_rank(node: Node[Any]) -> bool:
    return all(var.type.ndim == node.outputs[0].type.ndim for var in node.inputs)


def reduces_each(node: Node[Any]) -> bool:
    return reduces(node) and alike(node.inputs[len(node.outputs) :], node.instruction.subgraphs[0].outputs)


def calls_body(node: Node[Any]) -> bool:
    body = node.instruction.params["body"]
    return alike(node.inputs, body.inputs) and alike(body.outputs, node.outputs)


def foreign(node: Node[Any]) -> bool:
    """Only the callee knows its types, but no device holds float0."""
    return all(var.type.dtype is not dtypes.float0 for var in (*node.inputs, *node.outputs))
