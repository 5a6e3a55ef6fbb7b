"""In reproducible mode, an op that is not correctly rounded is a fixed formula. This takes the formula from the
lowering, and works it out in NumPy, with exact sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import TensorType, tensor_type
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.pipeline import formula_of
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloOp
from lowering.target import Unsupported
from xtensor._reference import exact, sums
from xtensor._reference.casts import cast
from xtensor._reference.exact_sums import EXACT_SUMS
from xtensor._reference.hlo_ops import ELEMENTWISE
from xtensor.errors import DeviceError

_FROM_OPERANDS: dict[HloOp, Callable[..., Any]] = {
    hlo.isolate: np.asarray,
    hlo.transpose: np.transpose,
    hlo.slice: lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))],
    hlo.concatenate: lambda *parts, axis: np.concatenate(parts, axis),
}


def _reduce(result: TensorType, x: np.ndarray, start: np.ndarray, combiner: HloOp, axes: Any) -> np.ndarray:
    if combiner is hlo.add:
        return EXACT_SUMS["sum"](result.dtype, x, axes)
    assert combiner is hlo.maximum
    return exact.maximum(cast(sums.largest(x, axes), result.dtype), start)


def _broadcast(result: TensorType, x: np.ndarray, axes: Any) -> np.ndarray:
    return np.broadcast_to(np.expand_dims(x, [n for n in range(result.ndim) if n not in axes]), result.shape)


# These take the result's type before the operands.
_WITH_RESULT: dict[HloOp, Callable[..., Any]] = {
    hlo.reduce: _reduce,
    hlo.broadcast_in_dim: _broadcast,
    hlo.reshape: lambda result, x: x.reshape(result.shape),
    hlo.bitcast_convert: lambda result, x: x.view(result.dtype.dtype),
    hlo.iota: lambda result, axis: np.indices(result.shape)[axis],
}


def _run(graph: HloGraph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    values, uses = dict(zip(graph.inputs, operands, strict=True)), graph.use_counts()

    def read(var: Var) -> np.ndarray:
        if isinstance(var, Literal):
            return np.broadcast_to(np.array(var.value, var.type.dtype.dtype), var.type.shape)
        uses[var] -= 1
        return values[var] if uses[var] else values.pop(var)

    for node in graph.nodes:
        (output,), op = node.outputs, node.instruction.op
        function = (
            ELEMENTWISE.get(op.name) or _FROM_OPERANDS.get(op) or functools.partial(_WITH_RESULT[op], output.type)
        )
        values[output] = cast(function(*map(read, node.inputs), **node.instruction.params), output.type.dtype)
    return [np.array(read(var)) for var in graph.outputs]


def _computed_type(node: Node, output: Var) -> TensorType:
    """An elementwise op may be computed in a wider dtype than its result's, to which the caller then rounds."""
    compute = node.instruction.compute
    if compute is None or compute.kind != output.type.dtype.kind:
        return output.type
    return output.type.with_element(compute.strong)


def by_formula(node: Node, *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
    """The operands are promoted, and for an elementwise op they may be any block of the node's."""
    op, shape = node.instruction.op, operands[0].shape
    inputs = [Var(tensor_type(x.shape, dtypes.BY_NUMPY[x.dtype].strong)) for x in operands]
    outputs = [Var(_computed_type(node, var).with_shape(shape) if op.elementwise else var.type) for var in node.outputs]
    alone = Node(Instruction(op, params, node.instruction.policy), inputs, outputs, None)
    try:
        return _run(formula_of(Graph(inputs, [alone], outputs)), operands)
    except Unsupported as error:
        raise DeviceError(str(error)) from None
