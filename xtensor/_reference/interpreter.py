"""Interprets a traced graph with each op's reference. It promotes and broadcasts by itself, and uses no pass."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import numpy as np

from lowering.dtypes import float0
from lowering.expand import arithmetic, conversion
from lowering.ir.graph import Graph, Node
from xtensor._reference import (
    arrays,
    casts,
    convolution,
    elementary,
    exact,
    fused_attention,
    linalg,
    movement,
    neural,
    special,
    sums,
    threefry,
)
from xtensor._reference.casts import cast
from xtensor._reference.exact_sums import EXACT_SUMS
from xtensor._reference.formulas import by_formula
from xtensor._reference.ordered_products import PRODUCTS, scatter_product
from xtensor._reference.rounded import FUNCTIONS, correctly_rounded
from xtensor._reference.table import Arrays, Reference, Tolerance, widened
from xtensor._reference.walk import ArrayWalker, Nesting

_FAMILIES = (
    arrays, casts, convolution, elementary, exact, fused_attention, linalg, movement, neural, special, sums, threefry,
)  # fmt: skip
REFERENCES = {op: reference for family in _FAMILIES for op, reference in family.reference.items()}
BLOCK = 1 << 16  # elements; references compute in wide types, whose temporaries would dwarf a large operand
# For each operand of these ops, the zero that stands for float0. Adding -0 leaves every other summand as it is.
_ZEROS = {
    arithmetic.add_op: (-0.0, -0.0),
    arithmetic.subtract_op: (-0.0, 0.0),
    conversion.convert_op: (0.0,),
}


class Interpreter(ArrayWalker):
    def apply(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        return evaluate(node, operands)


def interpret(graph: Graph, arguments: Arrays) -> list[np.ndarray]:
    return Interpreter().run(graph, arguments)


def reference_of(node: Node) -> Reference:
    op = node.instruction.op.name
    if op not in REFERENCES:
        raise NotImplementedError(f"[{op}] This op has no reference.")
    usual = REFERENCES[op]
    gives_floats = bool(node.outputs) and node.outputs[0].type.dtype.kind in "fc"
    if node.instruction.policy.reproducible and usual.tolerance is not None and gives_floats:
        return _reproducible(node, usual)
    return usual


def _reproducible(node: Node, usual: Reference) -> Reference:
    """Returns the reference of an op in reproducible mode. That mode has one right answer, and so no tolerance."""
    op = node.instruction.op.name
    dtype = node.outputs[0].type.dtype
    combine = node.instruction.params.get("combine")
    if combine in ("set", "min", "max") or op == "kernel":  # the second gives its formula's result as it is
        return Reference(usual.evaluate)
    if combine == "multiply":
        return Reference(functools.partial(scatter_product, dtype))
    if op in PRODUCTS:
        return Reference(functools.partial(PRODUCTS[op], dtype))
    if op in EXACT_SUMS:
        return Reference(functools.partial(EXACT_SUMS[op], dtype))
    if op in FUNCTIONS and dtype.kind == "f" and dtype.bits < 64:
        return Reference(functools.partial(correctly_rounded, op, usual.evaluate))
    return Reference(functools.partial(by_formula, node))


def promoted(node: Node, operands: Arrays) -> list[np.ndarray]:
    """Returns the operands as a reference takes them: promoted, and broadcast if the op is elementwise."""
    instruction = node.instruction
    if compute := instruction.compute:
        with np.errstate(all="ignore"):
            operands = [cast(x, compute) if promotes else x for x, promotes in zip(operands, instruction.promoted)]
            if compute.kind == "f" and instruction.op.elementwise and not any(instruction.promoted):
                # Floats are compared with integers exactly.
                operands = [widened(x).astype(np.longdouble) for x in operands]
    if not instruction.op.elementwise:
        return list(operands)
    shape = node.outputs[0].type.shape
    return [x if x.shape == shape else np.broadcast_to(x, shape) for x in operands]


def blocks(wholes: Arrays) -> Iterator[tuple[int, list[np.ndarray]]]:
    """Cuts arrays of one shape into flat blocks. It yields the offset of each block, and that block of each array."""
    flat = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in wholes]
    for offset in range(0, wholes[0].size, BLOCK):
        yield offset, [x[offset : offset + BLOCK] for x in flat]


def expected_of(node: Node, operands: Arrays) -> list[np.ndarray]:
    """Returns the right results for promoted operands, or for a block of such operands."""
    with np.errstate(all="ignore"):
        found = reference_of(node).evaluate(*operands, **node.instruction.params)
        results = found if isinstance(found, list | tuple) else [found]
        return [cast(x, var.type.dtype) for x, var in zip(results, node.outputs, strict=True)]


def tolerances_of(node: Node, expected: Arrays, operands: Arrays) -> Sequence[Tolerance]:
    """Returns the absolute error allowed in each result, or None for a result that is exact."""
    rule = reference_of(node).tolerance
    if rule is None or all(x.dtype.kind in "biu" for x in expected):
        return [None] * len(expected)
    results = list(expected) if len(expected) > 1 else expected[0]
    with np.errstate(all="ignore"):
        found = rule(results, *operands, **node.instruction.params)
    return found if isinstance(found, list | tuple) else [found] * len(expected)


def may_round(node: Node) -> bool:
    """Whether two right answers of an op may differ. A loop or a branch may round if an op inside it may."""
    instruction = node.instruction
    if instruction.subgraphs:
        return any(may_round(inner) for graph in instruction.subgraphs for inner in graph.nodes)
    gives_floats = any(var.type.dtype.kind in "fc" for var in node.outputs)
    if reference_of(node).tolerance is None or not gives_floats:
        return False
    if not instruction.op.elementwise:
        return True
    # Some ops, such as `sqrt`, are exact only for real operands, so the tolerance is tried on operands of 1.
    compute = instruction.compute
    ones = [np.ones(1, (compute or var.type.dtype).dtype) for var in node.inputs]
    return tolerances_of(node, expected_of(node, ones), ones)[0] is not None


def _with_zeros_for_float0(node: Node, operands: Arrays) -> list[np.ndarray]:
    filled = []
    for x, zero in zip(operands, _ZEROS[node.instruction.op]):
        if x.dtype == float0.dtype:
            x = np.full(x.shape, complex(zero, zero))
        filled.append(cast(x, node.outputs[0].type.dtype))
    return filled


def evaluate(node: Node, operands: Arrays) -> list[np.ndarray]:
    """Returns the right results of an op that holds no graph."""
    types = [var.type for var in node.outputs]
    if types and all(t.dtype is float0 or t.size == 0 for t in types):
        return [np.zeros(t.shape, t.dtype.dtype) for t in types]
    if node.instruction.op in _ZEROS and any(x.dtype == float0.dtype for x in operands):
        operands = _with_zeros_for_float0(node, operands)
    operands = promoted(node, operands)
    if not node.instruction.op.elementwise or types[0].size <= BLOCK:
        return expected_of(node, operands)
    results = [np.empty(t.size, t.dtype.dtype) for t in types]
    for offset, pieces in blocks(operands):
        for result, piece in zip(results, expected_of(node, pieces)):
            result[offset : offset + BLOCK] = piece
    return [x.reshape(t.shape) for x, t in zip(results, types)]
