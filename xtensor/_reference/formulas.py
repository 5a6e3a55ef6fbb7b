"""Works out the formulas of reproducible mode in NumPy.

In that mode, an op that is not correctly rounded is defined by a fixed formula of StableHLO ops. The formula is taken
from the lowering, and its sums are exact.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.pipeline import formula_of
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloOp
from lowering.target import Unsupported
from xtensor._reference import exact, hlo_ops, sums
from xtensor._reference.casts import cast
from xtensor._reference.exact_sums import EXACT_SUMS
from xtensor._reference.walk import run_nodes
from xtensor.errors import DeviceError

_FROM_OPERANDS: dict[HloOp, Callable[..., np.ndarray]] = {
    hlo.isolate: np.asarray,
    hlo.transpose: np.transpose,
    hlo.slice: lambda x, starts, stops, steps: x[tuple(map(slice, starts, stops, steps))],
    hlo.concatenate: lambda *parts, axis: np.concatenate(parts, axis),
}


def _reduce(result: TensorType, x: np.ndarray, start: np.ndarray, combiner: HloOp, axes: Shape) -> np.ndarray:
    if combiner is hlo.add:
        return EXACT_SUMS["sum"](result.dtype, x, axes)
    assert combiner is hlo.maximum
    return exact.maximum(cast(sums.largest(x, axes), result.dtype), start)


# These take the result's type before the operands.
_WITH_RESULT: dict[HloOp, Callable[..., np.ndarray]] = {
    hlo.reduce: _reduce,
    hlo.broadcast_in_dim: lambda result, x, axes: hlo_ops.broadcast_in_dim(x, result.shape, axes),
    hlo.reshape: lambda result, x: x.reshape(result.shape),
    hlo.bitcast_convert: lambda result, x: hlo_ops.bitcast_convert(x, result.shape, result.dtype.dtype),
    hlo.iota: lambda result, axis: hlo_ops.iota(result.shape, axis),
}


def _literal(var: Literal, reader: Node[HloOp] | None) -> np.ndarray:
    return np.broadcast_to(np.array(var.value, var.type.dtype.dtype), var.type.shape)


def _step(node: Node[HloOp], operands: list[np.ndarray], live: object) -> list[np.ndarray]:
    op = node.instruction.op
    (output,) = node.outputs
    if op.name in hlo_ops.ELEMENTWISE:
        function = hlo_ops.ELEMENTWISE[op.name]
    elif op in _FROM_OPERANDS:
        function = _FROM_OPERANDS[op]
    else:
        function = functools.partial(_WITH_RESULT[op], output.type)
    return [cast(function(*operands, **node.instruction.params), output.type.dtype)]


def _computed_type(node: Node, output: Var) -> TensorType:
    """An elementwise op may be computed in a wider dtype than its result's, to which the caller then rounds."""
    compute = node.instruction.compute
    if compute is None or compute.kind != output.type.dtype.kind:
        return output.type
    return output.type.with_element(compute.strong)


def by_formula(node: Node, *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
    """Returns the results of `node`. The operands are promoted, and may be any block of an elementwise op's."""
    op = node.instruction.op
    inputs = [Var(tensor_type(x.shape, dtypes.BY_NUMPY[x.dtype].strong)) for x in operands]
    types = [var.type for var in node.outputs]
    if op.elementwise:
        types = [_computed_type(node, var).with_shape(operands[0].shape) for var in node.outputs]
    outputs = [Var(type_) for type_ in types]
    alone = Node(Instruction(op, params, node.instruction.policy), inputs, outputs, None)
    try:
        formula = formula_of(Graph(inputs, [alone], outputs))
    except Unsupported as error:
        raise DeviceError(str(error)) from None
    return [np.array(x) for x in run_nodes(formula, operands, _literal, _step)]
