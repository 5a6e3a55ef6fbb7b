"""Interprets a traced graph with each op's reference. It promotes and broadcasts by itself, and uses no pass."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import float0
from lowering.expand import arithmetic, control, conversion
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
from xtensor._reference.table import Reference, widened
from xtensor._reference.walk import Path, Walker

_FAMILIES = (
    arrays, casts, convolution, elementary, exact, fused_attention, linalg, movement, neural, special, sums, threefry,
)  # fmt: skip
REFERENCES = {op: reference for family in _FAMILIES for op, reference in family.reference.items()}
Arrays = Sequence[np.ndarray]
BLOCK = 1 << 16  # elements; references compute in wide types, whose temporaries would dwarf a large operand
# For each operand of these ops, the zero that stands for float0. Adding -0 leaves every other summand as it is.
_ZEROS = {arithmetic.add_op: (-0.0, -0.0), arithmetic.subtract_op: (-0.0, 0.0), conversion.convert_op: (0.0,)}


class Interpreter(Walker):
    def apply(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        return evaluate(node, operands)


def interpret(graph: Graph, arguments: Arrays) -> list[np.ndarray]:
    return Interpreter().run(graph, arguments)


def reference_of(node: Node) -> Reference:
    op = node.instruction.op.name
    if op not in REFERENCES:
        raise NotImplementedError(f"[{op}] This op has no reference.")
    usual = REFERENCES[op]
    rounds = node.instruction.policy.reproducible and usual.tolerance is not None
    return _reproducible(node, usual) if rounds and node.outputs[0].type.dtype.kind in "fc" else usual


def _reproducible(node: Node, usual: Reference) -> Reference:
    """There is one right answer, so there is no tolerance."""
    op, dtype, combine = node.instruction.op.name, node.outputs[0].type.dtype, node.instruction.params.get("combine")
    if combine in ("set", "min", "max"):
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
    """The operands as a reference takes them."""
    instruction = node.instruction
    if compute := instruction.compute:
        with np.errstate(all="ignore"):
            operands = [cast(x, compute) if on else x for x, on in zip(operands, instruction.promoted)]
            if compute.kind == "f" and instruction.op.elementwise and not any(instruction.promoted):
                # Floats are compared with integers exactly.
                operands = [widened(x).astype(np.longdouble) for x in operands]
    shape = node.outputs[0].type.shape if instruction.op.elementwise else None
    return [x if shape in (None, x.shape) else np.broadcast_to(x, shape) for x in operands]


def blocks(wholes: Arrays) -> Iterator[tuple[slice, list[np.ndarray]]]:
    """Matching flat pieces of arrays of one shape."""
    flat = [x.reshape(-1) if x.flags.c_contiguous else x.flat for x in wholes]
    for start in range(0, wholes[0].size, BLOCK):
        part = slice(start, start + BLOCK)
        yield part, [x[part] for x in flat]


def expected_of(node: Node, operands: Arrays) -> list[np.ndarray]:
    """The results for promoted operands, or for a block of them."""
    with np.errstate(all="ignore"):
        found = reference_of(node).evaluate(*operands, **node.instruction.params)
        results = found if isinstance(found, list | tuple) else [found]
        return [cast(x, var.type.dtype) for x, var in zip(results, node.outputs, strict=True)]


def tolerances_of(node: Node, expected: Arrays, operands: Arrays) -> Sequence[Any]:
    """The absolute error allowed in each result, or None where it is exact."""
    rule = reference_of(node).tolerance
    if rule is None or all(x.dtype.kind in "biu" for x in expected):
        return [None] * len(expected)
    with np.errstate(all="ignore"):
        found = rule(list(expected) if len(expected) > 1 else expected[0], *operands, **node.instruction.params)
    return found if isinstance(found, list | tuple) else [found] * len(expected)


def may_round(node: Node) -> bool:
    """Whether two right answers may differ. For a loop or a branch, whether that holds of an op inside."""
    instruction = node.instruction
    if instruction.subgraphs:
        return any(may_round(inner) for graph in instruction.subgraphs for inner in graph.nodes)
    if reference_of(node).tolerance is None or not any(var.type.dtype.kind in "fc" for var in node.outputs):
        return False
    if not instruction.op.elementwise:
        return True
    compute = instruction.compute
    ones = [np.ones(1, (compute or var.type.dtype).dtype) for var in node.inputs]
    return tolerances_of(node, expected_of(node, ones), ones)[0] is not None


def rounded_outputs(graph: Graph, inputs: Sequence[bool] = ()) -> list[bool]:
    """Which outputs depend on an op that may round, or on one of the marked `inputs`."""
    marked = set(itertools.compress(graph.inputs, inputs))
    for node in graph.nodes:
        marked.update(itertools.compress(node.outputs, rounded_results(node, [var in marked for var in node.inputs])))
    return [var in marked for var in graph.outputs]


def rounded_results(node: Node, operands: Sequence[bool] = ()) -> list[bool]:
    """The same for one node. Each result of a loop or a branch goes by the ops that lead to it."""
    instruction, marks = node.instruction, list(operands or [False] * len(node.inputs))
    if not instruction.subgraphs:
        return [any(marks) or may_round(node)] * len(node.outputs)
    if instruction.op is control.switch_op:
        return [marks[0] or any(each) for each in zip(*[rounded_outputs(g, marks[1:]) for g in instruction.subgraphs])]
    (*conditions, body), (fixed, carried, _) = instruction.subgraphs, instruction.groups
    while True:
        results = rounded_outputs(body, marks)
        carry = [before or after for before, after in zip(marks[fixed : fixed + carried], results)]
        if carry == marks[fixed : fixed + carried]:
            ends_by_rounding = any(rounded_outputs(condition, marks)[0] for condition in conditions)
            return [ends_by_rounding or mark for mark in carry + results[carried:]]
        marks[fixed : fixed + carried] = carry


def evaluate(node: Node, operands: Arrays) -> list[np.ndarray]:
    types = [var.type for var in node.outputs]
    if types and all(t.dtype is float0 or t.size == 0 for t in types):
        return [np.zeros(t.shape, t.dtype.dtype) for t in types]
    if node.instruction.op in _ZEROS and any(x.dtype == float0.dtype for x in operands):
        operands = [
            cast(np.full(x.shape, complex(zero, zero)) if x.dtype == float0.dtype else x, types[0].dtype)
            for x, zero in zip(operands, _ZEROS[node.instruction.op])
        ]
    operands = promoted(node, operands)
    if not node.instruction.op.elementwise or types[0].size <= BLOCK:
        return expected_of(node, operands)
    results = [np.empty(t.size, t.dtype.dtype) for t in types]
    for part, pieces in blocks(operands):
        for result, piece in zip(results, expected_of(node, pieces)):
            result[part] = piece
    return [x.reshape(t.shape) for x, t in zip(results, types)]
