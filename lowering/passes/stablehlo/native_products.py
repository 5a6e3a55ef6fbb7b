"""Hands matrix products with float32 sums to the native extension's kernel.

XLA's libraries spend much of a product on setting up, are slow when the left operand is transposed, and read only
float32. XLA keeps the smallest products, which it compiles in line, and those whose vectors would be mostly empty.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from lowering import dtypes
from lowering.dtypes import Shape, TensorType, tensor_type
from lowering.expand.native_calls import call_kernel
from lowering.ir.graph import Var
from lowering.ir.type_rules import AxesOfEach
from lowering.passes.rewriter import BuildingRewriter
from lowering.plan import Plan
from lowering.stablehlo import ops as hlo
from lowering.stablehlo.builder import Term
from lowering.stablehlo.ops import HloGraph, HloNode

_TRAITS = hlo.CallTraits(narrow_operands=(dtypes.bfloat16, dtypes.float16, dtypes.int8), rounds_to_bfloat16=True)

_FEWEST_PRODUCTS = 2**16
_SHORTEST_SIDE = 8
_FEW = 24  # rows, which the kernel multiplies without packing the other operand
_FEWEST_WEIGHTS = 2**14  # of the matrix that a few rows multiply
_SHORTEST_ROW = 32  # of that matrix, as it lies in memory
MOST_ELEMENTS = 2**19  # about a core's cache
_PRODUCTS_PER_ELEMENT = 16  # for each core
_WITHOUT_WORK = (hlo.broadcast_in_dim, hlo.reshape, hlo.runtime_one)


class _Factor(NamedTuple):
    """An operand as a stack of matrices."""

    lines: int  # the rows or columns that it gives the result
    length: int  # of the summed axis
    sums_last: bool  # whether the summed axis is its last

    @property
    def shape(self) -> Shape:
        return (self.lines, self.length) if self.sums_last else (self.length, self.lines)


def native_products(graph: HloGraph, plan: Plan) -> HloGraph:
    if not any(map(_factors_of, graph.nodes_of(hlo.dot_general))):
        return graph
    return _ProductReplacer(plan.target).run(graph)


class _ProductReplacer(BuildingRewriter):
    def rewrite(self, node: HloNode, inputs: Sequence[Var]) -> Sequence[Var]:
        factors = _factors_of(node) if node.instruction.op is hlo.dot_general else None
        if factors is None:
            return self.keep(node, inputs)
        left, right = factors
        x, y = self.terms(node, inputs)
        batch_axes = node.instruction.params["batch"][0]
        stack = x.shape[: len(batch_axes)]
        x = x.reshape(stack + left.shape)
        y = y.reshape(stack + right.shape)
        if right.lines <= _FEW and right.lines < left.lines:  # the kernel takes few rows, and not few columns
            product = _swapped(_product(y, right, x, left))
        else:
            product = _product(x, left, y, right)
        return [product.reshape(node.outputs[0].type.shape).var]


def _product(x: Term, left: _Factor, y: Term, right: _Factor) -> Term:
    left_transposed = not left.sums_last
    right_transposed = right.sums_last
    if left_transposed and left.lines <= _FEW:
        x = _swapped(x)
        left_transposed = False
    name = f"{x.builder.target.matmul_kernel}_{_letter(left_transposed)}{_letter(right_transposed)}"
    result = tensor_type((*x.shape[:-2], left.lines, right.lines), dtypes.float32.strong)
    return call_kernel(name, [x, y], result, _TRAITS)


def _letter(transposed: bool) -> str:
    """A kernel's name ends in a letter for each operand, as in BLAS."""
    return "t" if transposed else "n"


def _swapped(x: Term) -> Term:
    """`x` with its last two axes exchanged."""
    *stack, rows, columns = x.shape
    if 1 in (rows, columns):
        return x.reshape((*stack, columns, rows))
    return x.transpose((*range(len(stack)), x.ndim - 1, x.ndim - 2))


def plan_threads(graph: HloGraph, plan: Plan) -> HloGraph:
    """Decides whether XLA may split single ops between threads.

    Splitting an op moves the program to whichever thread finishes last. Where the ops are short and the products are
    most of the work, that costs more than it saves.
    """
    nodes = list(graph.walk())
    native = {node for node in nodes if node.instruction.op is hlo.dot_general and _factors_of(node)}
    if not native:
        plan.splits_ops = True
        return graph
    others = [node for node in nodes if node not in native and node.instruction.op not in _WITHOUT_WORK]
    sizes = [node.largest_size() for node in others]
    has_long_op = max(sizes, default=0) > MOST_ELEMENTS
    products = sum(map(_multiplications, native))
    is_mostly_products = products > sum(sizes) * plan.target.cores * _PRODUCTS_PER_ELEMENT
    plan.splits_ops = has_long_op or not is_mostly_products
    return graph


def _multiplications(dot: HloNode) -> int:
    (summed,), _ = dot.instruction.params["contract"]
    return dot.outputs[0].type.size * dot.inputs[0].type.shape[summed]


def _factors_of(node: HloNode) -> tuple[_Factor, _Factor] | None:
    """None if the product is left to XLA."""
    if node.inputs[0].type.dtype is not dtypes.float32:
        return None
    params = node.instruction.params
    x, y = node.inputs
    return _factors(x.type, y.type, params["contract"], params["batch"])


@functools.lru_cache(maxsize=1024)
def _factors(x: TensorType, y: TensorType, contract: AxesOfEach, batch: AxesOfEach) -> tuple[_Factor, _Factor] | None:
    depth = len(batch[0])
    leading = tuple(range(depth))
    are_stacks_of_matrices = tuple(batch) == (leading, leading) and max(x.ndim, y.ndim) <= depth + 2
    if len(contract[0]) != 1 or not are_stacks_of_matrices:
        return None
    (left_summed,), (right_summed,) = contract
    left = _factor(x.shape[depth:], left_summed - depth)
    right = _factor(y.shape[depth:], right_summed - depth)
    thin, wide = sorted((left, right))
    if thin.lines < _SHORTEST_SIDE:
        is_worth_it = wide.lines * wide.length >= _FEWEST_WEIGHTS and wide.shape[1] >= _SHORTEST_ROW
    else:
        is_worth_it = left.length >= _SHORTEST_SIDE and left.lines * right.lines * left.length >= _FEWEST_PRODUCTS
    return (left, right) if is_worth_it else None


def _factor(shape: Shape, summed: int) -> _Factor:
    lines = shape[1 - summed] if len(shape) == 2 else 1
    return _Factor(lines, shape[summed], sums_last=summed == len(shape) - 1)
