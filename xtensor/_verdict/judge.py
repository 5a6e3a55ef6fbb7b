"""Decides whether one op's results are within its bound, and if they are not, in what way."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lowering.ir.graph import Node
from xtensor._reference.interpreter import BLOCK, blocks, evaluate, expected_of, promoted, reference_of, tolerances_of
from xtensor._reference.table import Arrays, Tolerance, finite_size
from xtensor._verdict.elements import (
    KINDS,
    NON_FINITE,
    bits_differ,
    flushed,
    identical,
    is_inexact,
    kind_numbers,
    outside,
    same_outcomes,
)
from xtensor._verdict.faults import MOST_EXAMPLES, Fault, examples_at, fault_at, shown


class _WrongElements(NamedTuple):
    """The elements of one of an op's results that are outside its bound. The arrays have an entry for each element."""

    result: int
    positions: np.ndarray  # in the flattened result
    kinds: np.ndarray  # as `kind_numbers` gives them
    expected: np.ndarray

    def first_of_kind(self, kind: int, offset: int) -> _WrongElements:
        """Returns the few elements that serve as examples of `kind`, with `offset` added to their positions."""
        picked = np.flatnonzero(self.kinds == kind)[:MOST_EXAMPLES]
        positions = self.positions[picked] + offset
        return _WrongElements(self.result, positions, self.kinds[picked], self.expected[picked])


def _demanding_nan(tolerance: Tolerance, operands: Arrays, expected: np.ndarray) -> np.ndarray:
    """Tightens an unlimited tolerance of a complex elementwise op: only an infinity may do away with a NaN."""
    assert tolerance is not None
    given_nan = np.any([np.isnan(x) for x in operands], 0)
    given_infinity = np.any([np.isinf(x) for x in operands], 0)
    must_be_nan = np.isposinf(tolerance) & np.isnan(expected) & given_nan & ~given_infinity
    return np.where(must_be_nan, np.nan, tolerance)


def _wrong_elements(node: Node, operands: Arrays, results: Arrays) -> Iterator[_WrongElements]:
    """Yields the wrong elements of each result that has some. The operands are promoted."""
    expected_results = expected_of(node, operands)
    if identical(results, expected_results):
        return
    tolerances = tolerances_of(node, expected_results, operands)
    elementwise = node.instruction.op.elementwise
    for n, (actual, expected, tolerance) in enumerate(zip(results, expected_results, tolerances)):
        is_complex = actual.dtype.kind == "c"
        zeros_signed = (elementwise or reference_of(node).signs_zeros) and not is_complex
        if elementwise and is_complex and tolerance is not None:
            tolerance = _demanding_nan(tolerance, operands, expected)
        wrong = np.asarray(outside(actual, expected, tolerance, zeros_signed))
        if not wrong.any():
            continue
        flushed_operands = [flushed(x) for x in operands]
        if_flushing = flushed(expected_of(node, flushed_operands)[n])
        flushing_explains = ~outside(actual, if_flushing, tolerance) & bits_differ(if_flushing, expected)
        kinds = kind_numbers(actual, expected, flushing_explains)
        yield _WrongElements(n, np.flatnonzero(wrong), kinds[wrong], expected[wrong])


def faults_of(node: Node, operands: Arrays, results: Mapping[str, Arrays]) -> list[Fault]:
    """Checks an op's results against its reference and bound, and returns a fault for each kind of difference.

    `results` has an entry for each side, by its label. Only the first side is checked. The examples show the others.
    """
    actual = next(iter(results.values()))
    size = sum(x.size for x in actual)
    if size == 0:
        return []
    operands = promoted(node, operands)
    arrays = [*operands, *actual]
    pieces: Iterable[tuple[int, list[np.ndarray]]] = [(0, arrays)]
    if node.instruction.op.elementwise and actual[0].size > BLOCK:
        pieces = blocks(arrays)

    count = 0
    first_by_kind: dict[int, _WrongElements] = {}
    for offset, piece in pieces:
        for wrong in _wrong_elements(node, piece[: len(operands)], piece[len(operands) :]):
            count += len(wrong.positions)
            for kind in np.unique(wrong.kinds):
                if kind not in first_by_kind:
                    first_by_kind[kind] = wrong.first_of_kind(kind, offset)

    faults = []
    for kind, wrong in sorted(first_by_kind.items()):
        by_side = {label: computed[wrong.result] for label, computed in results.items()}
        examples = examples_at(wrong.positions, by_side, node, operands)
        for example, expected in zip(examples, wrong.expected):
            example.outputs["reference"] = shown(expected)
        faults.append(Fault(KINDS[kind], count, size, actual[wrong.result].dtype.name, examples))
    return faults


def judge(node: Node, operands: Arrays, results: Mapping[str, Arrays]) -> Fault | None:
    """Returns the first of the faults that `faults_of` finds, or None if the op is within its bound."""
    faults = faults_of(node, operands, results)
    return faults[0] if faults else None


def has_non_finite_fault(node: Node, operands: Arrays, results: Arrays) -> bool:
    """Whether the op is outside its bound in a NaN or an infinity."""
    if same_outcomes(results, evaluate(node, operands)):  # the usual case, which needs no bound worked out
        return False
    return any(fault.kind in NON_FINITE for fault in faults_of(node, operands, {"": results}))


def judge_whole(results: Mapping[str, Arrays], rounded: Sequence[bool] = ()) -> Fault | None:
    """Checks one run of a loop or a branch against another.

    Such a node has no bound of its own. The results that `rounded` marks need only share the first half of their
    digits, and the other results must have the same bits.
    """
    for by_side, rounds in itertools.zip_longest(zip(*results.values()), rounded):
        actual, expected = by_side[:2]
        tolerance = None
        if rounds and is_inexact(expected):
            largest = finite_size(expected).max(initial=0)
            tolerance = math.sqrt(ml_dtypes.finfo(expected.dtype).eps) * largest
        wrong = np.asarray(outside(actual, expected, tolerance))
        if wrong.any():
            return fault_at(wrong, dict(zip(results, by_side)))
    return None
