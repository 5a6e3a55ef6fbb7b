"""One sample in one dtype: its program, and the verdict on what a side made of it."""

from __future__ import annotations

import dataclasses
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lowering.dtypes import DType
from lowering.fast_math import Policy
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor._conformance.inputs import rounds_of
from xtensor._conformance.thresholds import LARGE
from xtensor._core.config import config
from xtensor._reference.interpreter import may_round
from xtensor._reference.samples.sample import Sample
from xtensor._reference.table import Arrays
from xtensor._reference.walk import ArrayWalker, Nesting
from xtensor._sides.side import Side
from xtensor._sides.subject import Subject, with_data
from xtensor._verdict.dependence import rounded_results
from xtensor._verdict.elements import KINDS, digests
from xtensor._verdict.faults import Fault, shown
from xtensor._verdict.judge import faults_of, judge_whole

_MOST_STORED = 64  # elements of one output; a longer output is stored as a few elements and a checksum


@dataclasses.dataclass
class Cell:
    """One sample in one dtype. Each of `outputs` has a leading axis of calls, if there were several."""

    name: str
    dtype: str
    inputs: int  # a checksum of the arguments of every call
    outputs: list[np.ndarray]
    faults: list[tuple[str, Fault]]  # for each kind, the first op that was outside its bound
    error: str | None = None


class Job:
    """The work of one cell. It is given the results of each round of arguments, and then makes the `Cell`.

    `program` runs on the side, and `graph` is judged. They are the same unless `repeats` has the arguments of an
    elementwise sample tiled, so that the device uses the kernel that it has for large arrays.
    """

    def __init__(self, sample: Sample, dtype: DType, policy: Policy, repeats: bool) -> None:
        self.sample = sample
        self.dtype = dtype
        arguments = next(self.rounds())
        self.copies = 1
        if repeats and sample.elementwise and dtype.kind in "fc":
            self.copies = math.ceil(LARGE / len(arguments[0]))
        self.graph, self.captured, self.output_count = _trace(sample, arguments, policy)
        self.program = self.graph
        if self.copies > 1:
            self.program = _trace(sample, self._repeated(arguments), policy).graph
        self.size = 1 + sum(1 for _ in self.graph.walk())
        self.start()

    def start(self) -> None:
        """Forgets the results of all rounds so far."""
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
        """Splits tiled results into their copies, and returns the copies that differ from each other.

        Copies may differ because a kernel has separate code for its first and last elements, and for each thread's.
        """
        if self.copies == 1:
            return [results]
        by_copy = [x.reshape(self.copies, -1) if x.ndim else np.broadcast_to(x, self.copies) for x in results]
        numbers_by_bytes = {b"".join(x[n].tobytes() for x in by_copy): n for n in range(self.copies)}
        return [[x[n, ...] for x in by_copy] for n in numbers_by_bytes.values()]

    def take(self, label: str, arguments: Arrays, results: Arrays, judged: bool) -> None:
        """Stores the results of one round. If the copies differ, a copy that is outside its bound is stored."""
        for x in arguments:
            self._checksum = zlib.crc32(x.tobytes(), self._checksum)
        copies = self._distinct_copies(results)
        wrong = [copy for copy in copies if judged and not self._judge(label, arguments, copy)]
        stored = wrong[0] if wrong else copies[0]
        outputs = list(stored[: self.output_count])
        if not self.sample.elementwise:
            outputs = [part for x in outputs for part in _shortened(x)]
        self._stored.append(outputs)

    def _judge(self, label: str, arguments: Arrays, seen: Arrays) -> bool:
        """Notes the faults in one copy of the results, and returns whether there were none."""
        judge = _ResultJudge(label, dict(zip(self.graph.outputs, seen)))
        expected = judge.run(self.graph, [*self.captured, *arguments])
        for var, actual, wanted in zip(self.graph.outputs, seen, expected):
            if isinstance(var, Literal) or var in self.graph.inputs:
                judge.compare("result", [actual], [wanted])
        for op, fault in judge.found:
            if self.sample.elementwise and len(self.graph.nodes) > 1:
                op = self.sample.name
                fault = _with_own_inputs(fault, arguments)
            self._faults.setdefault(fault.kind, (op, fault))
        return not judge.found

    def cell(self, error: str | None = None) -> Cell:
        if error is not None:
            self._checksum = zlib.crc32(b"".join(x.tobytes() for arguments in self.rounds() for x in arguments))
        outputs = [np.stack(column) if len(column) > 1 else column[0] for column in zip(*self._stored)]
        faults = [self._faults[kind] for kind in KINDS if kind in self._faults]
        return Cell(self.sample.name, self.dtype.name, self._checksum, outputs, faults, error)


class _TracedSample(NamedTuple):
    graph: Graph  # it gives the sample's outputs, and then the result of each op that may round
    captured: list[np.ndarray]
    output_count: int  # of the sample itself


def _trace(sample: Sample, arguments: Arrays, policy: Policy) -> _TracedSample:
    with config.override(promotion="standard", x64=True, default_dtype_bits=32):
        subject = Subject("conformance", sample.function, arguments, policy)
    flat = subject.flat
    captured_count = len(subject.arguments) - len(arguments)
    rounded = [var for node in flat.nodes if may_round(node) for var in node.outputs]
    observed = [var for var in rounded if var not in flat.outputs]
    graph = Graph(flat.inputs, flat.nodes, [*flat.outputs, *observed])
    return _TracedSample(graph, with_data(subject.arguments[:captured_count]), len(flat.outputs))


def _shortened(x: np.ndarray) -> list[np.ndarray]:
    if x.size <= _MOST_STORED:
        return [x]
    first_middle_last = x.flat[[0, (x.size - 1) // 2, -1]]
    return [first_middle_last, np.array(digests([x]).bits, np.uint32)]


def _with_own_inputs(fault: Fault, arguments: Arrays) -> Fault:
    """Shows a chain's arguments in the examples. The op where an error shows need not be the op that made it."""
    examples = []
    for example in fault.examples:
        if len(example.index) == 1:
            inputs = tuple(shown(x[example.index]) for x in arguments)
            example = dataclasses.replace(example, inputs=inputs)
        examples.append(example)
    return dataclasses.replace(fault, examples=tuple(examples))


class _ResultJudge(ArrayWalker):
    """Runs the reference. Where the device's result is known it is judged, and later ops go on from it."""

    def __init__(self, label: str, known: dict[Var, np.ndarray]) -> None:
        self.label = label
        self.known = known
        self.found: list[tuple[str, Fault]] = []

    def step(self, node: Node, operands: Arrays, nesting: Nesting) -> Arrays:
        op = node.instruction.op.name
        expected: Arrays = ()
        if node.instruction.subgraphs or any(var not in self.known for var in node.outputs):
            expected = Side().step(node, operands)
        results = [self.known[var] if var in self.known else expected[n] for n, var in enumerate(node.outputs)]
        if node.instruction.subgraphs:
            self.compare(op, results, expected, rounded_results(node))
        elif not self.known.keys().isdisjoint(node.outputs):
            self.found += [(op, fault) for fault in faults_of(node, operands, {self.label: results})]
        return results

    def compare(self, op: str, results: Arrays, expected: Arrays, rounded: Sequence[bool] = ()) -> None:
        if fault := judge_whole({"device": results, "reference": expected}, rounded):
            self.found.append((op, fault))
