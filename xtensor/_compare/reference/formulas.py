"""In reproducible mode, an op that is not correctly rounded is a fixed formula. This takes the formula from the
lowering, and works it out in NumPy, with exact sums."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType, TensorType, tensor_type
from lowering.ir.graph import Graph, Instruction, Literal, Node, Var
from lowering.pipeline import formula_of
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloOp
from lowering.target import Unsupported
from xtensor._compare.reference import exact, movement, sums
from xtensor._compare.reference.casts import cast, complex_from
from xtensor._compare.reference.exact_sums import EXACT_SUMS
from xtensor.errors import DeviceError

_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_FROM_OPERANDS: dict[HloOp, Callable[..., Any]] = {
    hlo.add: np.add,
    hlo.subtract: np.subtract,
    hlo.multiply: np.multiply,
    hlo.divide: np.divide,
    hlo.negate: np.negative,
    hlo.abs: np.abs,
    hlo.sqrt: np.sqrt,
    hlo.floor: np.floor,
    hlo.round_nearest_even: np.rint,
    hlo.maximum: exact.maximum,
    hlo.minimum: exact.minimum,
    hlo.and_: np.bitwise_and,
    hlo.or_: np.bitwise_or,
    hlo.xor: np.bitwise_xor,
    hlo.not_: np.invert,
    hlo.shift_left: np.left_shift,
    hlo.shift_right_arithmetic: np.right_shift,
    hlo.shift_right_logical: np.right_shift,
    hlo.real: np.real,
    hlo.imag: np.imag,
    hlo.complex: complex_from,
    hlo.select: np.where,
    hlo.compare: lambda x, y, direction: _COMPARISONS[direction](x, y),
    hlo.convert: np.asarray,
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
        function = _FROM_OPERANDS.get(op) or functools.partial(_WITH_RESULT[op], output.type)
        values[output] = cast(function(*map(read, node.inputs), **node.instruction.params), output.type.dtype)
    return [np.array(read(var)) for var in graph.outputs]


def by_formula(node: Node, *operands: np.ndarray, **params: Any) -> list[np.ndarray]:
    """The operands are promoted, and for an elementwise op they may be any block of the node's."""
    op, shape = node.instruction.op, operands[0].shape
    inputs = [Var(tensor_type(x.shape, dtypes.BY_NUMPY[x.dtype].strong)) for x in operands]
    outputs = [Var(var.type.with_shape(shape) if op.elementwise else var.type) for var in node.outputs]
    alone = Node(Instruction(op, params, node.instruction.policy), inputs, outputs, None)
    try:
        return _run(formula_of(Graph(inputs, [alone], outputs)), operands)
    except Unsupported as error:
        raise DeviceError(str(error)) from None


def scatter_product(
    dtype: DType, x: np.ndarray, updates: np.ndarray, *indices: np.ndarray, combine: str, **place: Any
) -> np.ndarray:
    """Each element times the product of its values, whose neighbours are multiplied in pairs, level by level."""

    def multiply(view: np.ndarray, index: tuple[np.ndarray, ...], rows: np.ndarray) -> None:
        lengths = view.shape[: len(index)]
        keys = np.ravel_multi_index(index, lengths)
        order = np.argsort(keys, kind="stable")
        keys, rows = keys[order], rows[order]
        while (repeats := keys[:-1] == keys[1:]).any():
            leads = (np.arange(len(keys)) - np.searchsorted(keys, keys)) % 2 == 0
            pairs = np.flatnonzero(leads[:-1] & repeats)
            rows[pairs] = exact.multiply(rows[pairs], rows[pairs + 1])
            keys, rows = keys[leads], rows[leads]
        touched = np.unravel_index(keys, lengths)
        view[touched] = exact.multiply(view[touched], rows)

    return movement.combined(multiply, cast(x, dtype.accumulator), cast(updates, dtype.accumulator), indices, place)
