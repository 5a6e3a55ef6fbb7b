"""One sample in one dtype: its program, and the verdict on what a side made of it."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lowering.dtypes import DType
from lowering.fast_math import Policy
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor._conformance.inputs import rounds_of
from xtensor._conformance.thresholds import LARGE
from xtensor._core.config import config
from xtensor._reference.interpreter import Arrays, may_round, rounded_results
from xtensor._reference.samples.sample import Sample
from xtensor._reference.walk import Path, Walker
from xtensor._sides.side import Side
from xtensor._sides.subject import Subject, with_data
from xtensor._verdict.judge import KINDS, Fault, digests, faults_of, judge_whole, shown

_MOST_STORED = 64  # elements of one call's output; of a longer one, a few are stored with a checksum


@dataclasses.dataclass
class Cell:
    """One sample in one dtype. Each of `outputs` has a leading axis of calls, if there were several."""

    name: str
    dtype: str
    inputs: int  # a checksum
    outputs: list[np.ndarray]
    faults: list[tuple[str, Fault]]  # of each kind, the first op that was outside its bound
    error: str | None = None


class Job:
    """`program` runs on the side. `graph` is what is judged: the same, unless an elementwise sample is repeated."""

    def __init__(self, sample: Sample, dtype: DType, policy: Policy, repeats: bool) -> None:
        self.sample, self.dtype = sample, dtype
        first = next(self.rounds())
        self.copies = -(-LARGE // len(first[0])) if repeats and sample.elementwise and dtype.kind in "fc" else 1
        self.graph, self.captured, self.count = _observing(sample, first, policy)
        self.program = _observing(sample, self._repeated(first), policy)[0] if self.copies > 1 else self.graph
        self.size = 1 + sum(1 for _ in self.graph.walk())
        self.start()

    def start(self) -> None:
        self._checksum = 0
        self._stored: list[list[np.ndarray]] = []
        self._faults: dict[str, tuple[str, Fault]] = {}

    def rounds(self) -> Iterator[list[np.ndarray]]:
        return rounds_of(self.sample, self.dtype)

    def _repeated(self, arguments: Arrays) -> list[np.ndarray]:
        return [np.tile(x, self.copies) if self.copies > 1 else x for x in arguments]

    def operands(self, arguments: Arrays) -> list[np.ndarray]:
        return self.captured + self._repeated(arguments)

    def _distinct_copies(self, results: Arrays) -> list[Arrays]:
        """A kernel treats its first and last elements, and those of each thread, in code of their own."""
        if self.copies == 1:
            return [results]
        rows = [x.reshape(self.copies, -1) if x.ndim else np.broadcast_to(x, self.copies) for x in results]
        distinct = {b"".join(x[n].tobytes() for x in rows): n for n in range(self.copies)}
        return [[x[n, ...] for x in rows] for n in distinct.values()]

    def take(self, label: str, arguments: Arrays, results: Arrays, judged: bool) -> None:
        """Stores the results of one round. Of copies that differ, one that is outside its bound is stored."""
        for x in arguments:
            self._checksum = zlib.crc32(x.tobytes(), self._checksum)
        copies = self._distinct_copies(results)
        wrong = [seen for seen in copies if judged and not self._judge(label, arguments, seen)]
        outputs = (wrong or copies)[0][: self.count]
        self._stored.append(list(outputs) if self.sample.elementwise else [y for x in outputs for y in _shortened(x)])

    def _judge(self, label: str, arguments: Arrays, seen: Arrays) -> bool:
        checker = _Checker(label, dict(zip(self.graph.outputs, seen)))
        expected = checker.run(self.graph, [*self.captured, *arguments])
        for var, actual, wanted in zip(self.graph.outputs, seen, expected):
            if isinstance(var, Literal) or var in self.graph.inputs:
                checker.compare("result", [actual], [wanted])
        for op, fault in checker.found:
            if self.sample.elementwise and len(self.graph.nodes) > 1:
                op, fault = self.sample.name, _with_own_inputs(fault, arguments)
            self._faults.setdefault(fault.kind, (op, fault))
        return not checker.found

    def cell(self, error: str | None = None) -> Cell:
        if error is not None:
            self._checksum = zlib.crc32(b"".join(x.tobytes() for arguments in self.rounds() for x in arguments))
        outputs = [np.stack(column) if len(column) > 1 else column[0] for column in zip(*self._stored)]
        faults = [self._faults[kind] for kind in KINDS if kind in self._faults]
        return Cell(self.sample.name, self.dtype.name, self._checksum, outputs, faults, error)


def _observing(sample: Sample, arguments: Arrays, policy: Policy) -> tuple[Graph, list[np.ndarray], int]:
    """A graph that gives the sample's outputs and then each result that may round; its captures; the outputs' count."""
    with config.override(promotion="standard", x64=True, default_dtype_bits=32):
        subject = Subject("conformance", sample.function, arguments, policy)
    flat, captured = subject.flat, with_data(subject.arguments[: len(subject.arguments) - len(arguments)])
    observed = [var for node in flat.nodes if may_round(node) for var in node.outputs if var not in flat.outputs]
    return Graph(flat.inputs, flat.nodes, [*flat.outputs, *observed]), captured, len(flat.outputs)


def _shortened(x: np.ndarray) -> list[np.ndarray]:
    if x.size <= _MOST_STORED:
        return [x]
    return [x.flat[[0, (x.size - 1) // 2, -1]], np.array(digests([x])[0], np.uint32)]


def _with_own_inputs(fault: Fault, arguments: Arrays) -> Fault:
    """The op where a chain's error shows need not be the one that made it, so its operands would mislead."""
    examples = [
        dataclasses.replace(e, inputs=tuple(shown(x[e.index]) for x in arguments)) if len(e.index) == 1 else e
        for e in fault.examples
    ]
    return dataclasses.replace(fault, examples=tuple(examples))


class _Checker(Walker):
    """Runs the reference. Where the device's result is known it is judged, and later ops go on from it."""

    def __init__(self, label: str, known: dict[Var, np.ndarray]) -> None:
        self.label, self.known = label, known
        self.found: list[tuple[str, Fault]] = []

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        op, whole = node.instruction.op.name, all(var in self.known for var in node.outputs)
        expected = () if whole and not node.instruction.subgraphs else Side().step(node, operands)
        results = [self.known[var] if var in self.known else expected[n] for n, var in enumerate(node.outputs)]
        if node.instruction.subgraphs:
            self.compare(op, results, expected, rounded_results(node))
        elif not self.known.keys().isdisjoint(node.outputs):
            self.found += [(op, fault) for fault in faults_of(node, operands, {self.label: results})]
        return results

    def compare(self, op: str, results: Arrays, expected: Arrays, rounded: Sequence[bool] = ()) -> None:
        if fault := judge_whole({"device": results, "reference": expected}, rounded):
            self.found.append((op, fault))
