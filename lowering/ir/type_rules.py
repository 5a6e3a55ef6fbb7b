"""Each rule says whether a node's operands, parameters and results fit together. Both IRs use them.

A traced operand may still await its conversion, so most rules here speak of shapes alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.ir.graph import Node, Var

TypeRule = Callable[[Node[Any]], bool]


def alike(first: Sequence[Var], second: Sequence[Var]) -> bool:
    """Whether the shapes and dtypes match. Weakness does not count, since a device knows nothing of it."""
    return [var.type.mlir for var in first] == [var.type.mlir for var in second]


def giving(shape_of: Callable[..., Sequence[int]]) -> TypeRule:
    """The rule of an op whose result has the shape `shape_of(*operand_shapes, **params)`."""

    def rule(node: Node[Any]) -> bool:
        shape = shape_of(*[var.type.shape for var in node.inputs], **node.instruction.params)
        return tuple(shape) == node.outputs[0].type.shape

    return rule


def _contracted(x: Any, y: Any, contract: Any, batch: Any, **_: object) -> list[int]:
    if any([x[n] for n in axes[0]] != [y[n] for n in axes[1]] for axes in (contract, batch)):
        return [-1]
    free = [n for z, *used in zip((x, y), contract, batch) for axis, n in enumerate(z) if axis not in sum(used, ())]
    return [x[axis] for axis in batch[0]] + free


def _concatenated(*parts: Any, axis: int) -> list[int]:
    (rest,) = {(part[:axis], part[axis + 1 :]) for part in parts}
    return [*rest[0], sum(part[axis] for part in parts), *rest[1]]


keeps_shape = giving(lambda x, *_, **__: x)
broadcasts = giving(lambda *shapes, **_: np.broadcast_shapes(*shapes) if len(set(shapes)) > 1 else shapes[0])
transposes = giving(lambda x, axes: [x[axis] for axis in axes])
reduces = giving(lambda x, *_, axes, **__: [n for axis, n in enumerate(x) if axis not in axes])
slices = giving(lambda x, starts, stops, steps: [len(range(n)[a:b:c]) for n, a, b, c in zip(x, starts, stops, steps)])
contracts = giving(_contracted)
concatenates = giving(_concatenated)


def stretches(node: Node[Any]) -> bool:
    """The operand's `axes`, by default the last ones, keep their order, and are the result's or have length 1."""
    x, result = node.inputs[0].type.shape, node.outputs[0].type.shape
    axes = node.instruction.params.get("axes", range(len(result) - len(x), len(result)))
    return list(axes) == sorted(axes) and all(n in (1, result[axis]) for n, axis in zip(x, axes, strict=True))


def passes_on(node: Node[Any]) -> bool:
    return alike(node.inputs[: len(node.outputs)], node.outputs)


def calls(node: Node[Any], skipped: int = 0) -> bool:
    graphs = node.instruction.subgraphs
    return all(alike(node.inputs[skipped:], g.inputs) and alike(g.outputs, node.outputs) for g in graphs)


def branches(node: Node[Any]) -> bool:
    return node.inputs[0].type.mlir == "tensor<i32>" and calls(node, skipped=1)


def gives_flag(outputs: Sequence[Var]) -> bool:
    return [(var.type.shape, var.type.dtype) for var in outputs] == [((), dtypes.bool_)]


def loops(node: Node[Any]) -> bool:
    condition, body = node.instruction.subgraphs
    takes = alike(node.inputs, condition.inputs) and alike(node.inputs, body.inputs)
    carries = alike(node.inputs[len(node.inputs) - len(node.outputs) :], node.outputs)
    return takes and carries and alike(body.outputs, node.outputs) and gives_flag(condition.outputs)


def scans(node: Node[Any]) -> bool:
    (body,), (fixed, carried, sliced) = node.instruction.subgraphs, node.instruction.groups

    def stacked(variables: Sequence[Var], start: int) -> list[Var]:
        length = node.instruction.params["length"]
        return [*variables[:start], *[Var(x.type.with_shape((length, *x.type.shape))) for x in variables[start:]]]

    return (
        len(node.inputs) == fixed + carried + sliced
        and alike(node.inputs, stacked(body.inputs, fixed + carried))
        and alike(node.outputs, stacked(body.outputs, carried))
        and alike(node.inputs[fixed : fixed + carried], node.outputs[:carried])
    )
