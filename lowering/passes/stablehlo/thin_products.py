"""Hands the product of a few rows and a large matrix to a native kernel, which reads the matrix in its own dtype.

XLA would first copy narrow weights to float32, which takes many times as long as the product.
"""

from __future__ import annotations

from collections.abc import Sequence

from lowering import dtypes
from lowering.ir.graph import Var
from lowering.ir.promotion import holds_every_value
from lowering.passes.dead_code import remove_dead_code
from lowering.passes.rewriter import Rewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.ops import HloGraph, HloNode, HloOp

_MOST_ROWS = 4
_FEWEST_WEIGHTS = 2**14
_SHORTEST_ROW = 32  # of the matrix, as it lies in memory
_READABLE = (dtypes.float32, dtypes.bfloat16, dtypes.float16, dtypes.int8)


def thin_products(graph: HloGraph, plan: Plan) -> HloGraph:
    if not any(_matrix_side(node) is not None for node in graph.nodes_of(hlo.dot_general)):
        return graph
    return remove_dead_code(_Replacer().run(graph))


def _matrix_side(dot: HloNode) -> int | None:
    params = dot.instruction.params
    if dot.inputs[0].type.dtype is not dtypes.float32 or params["batch"][0] or len(params["contract"][0]) != 1:
        return None
    for side in (1, 0):
        matrix, x, (axis,) = dot.inputs[side].type, dot.inputs[1 - side].type, params["contract"][1 - side]
        rows = x.size // x.shape[axis]
        thin = rows == 1 or (rows <= _MOST_ROWS and side == 1 and axis == 1)
        if thin and x.ndim <= matrix.ndim == 2 and matrix.size >= _FEWEST_WEIGHTS and matrix.shape[1] >= _SHORTEST_ROW:
            return side
    return None


class _Replacer(Rewriter[HloOp]):
    def __init__(self) -> None:
        super().__init__()
        self.stored: dict[Var, Var] = {}  # for each value that was only widened, what it was

    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        op = node.instruction.op
        if op is hlo.convert:
            source = self.stored.get(inputs[0], inputs[0])
            if source.type.dtype in _READABLE and holds_every_value(node.outputs[0].type.dtype, source.type.dtype):
                self.stored[node.outputs[0]] = source
        if op is not hlo.dot_general or (side := _matrix_side(node)) is None:
            return self.keep(node, inputs)
        (axis,) = node.instruction.params["contract"][side]
        operands = [inputs[1 - side], self.stored.get(inputs[side], inputs[side])]
        target = f"xtensor_thin_product_{'nt'[axis]}"
        return [self.insert(node, hlo.custom_call, operands, node.outputs[0].type, target=target)]
