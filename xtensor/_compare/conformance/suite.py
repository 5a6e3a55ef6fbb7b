"""Runs the grid of samples by dtypes on one side, and holds each op in it to the reference.

Compiling takes nearly all the time, so many cells go into one program. They share no value, so none fuses with
another.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType
from lowering.expand import control
from lowering.fast_math import Policy
from lowering.ir.graph import Graph, Literal, Node, Var
from xtensor._compare.conformance.chains import CHAINS
from xtensor._compare.conformance.inputs import rounds_of
from xtensor._compare.judge import Fault, judge, judge_whole, shown
from xtensor._compare.reference.interpreter import Arrays, may_round
from xtensor._compare.reference.walk import Path, Walker
from xtensor._compare.samples import SAMPLES
from xtensor._compare.samples.sample import Sample
from xtensor._compare.sides import Side
from xtensor._compare.subject import Subject, with_data
from xtensor._core.config import config
from xtensor._core.state import local
from xtensor.errors import XtensorError

DTYPES = (dtypes.bool_, dtypes.uint8, dtypes.int32, *dtypes.FLOATS, *dtypes.COMPLEXES)
_BATCH_NODES = 120  # compile time grows faster than the program
_MAX_COMPILES = 8  # at once, to bound the memory that they take
# Besides the elementwise ones, these ops may round and still have a defined result for every input.
_SUMS = frozenset(
    {
        *("sum", "prod", "dot", "scatter", "mean", "mean_square", "cumulative_sum"),
        *("softmax", "log_softmax", "standardize", "cross_entropy"),
    }
)


@dataclasses.dataclass
class Cell:
    """One sample in one dtype. Each of `outputs` has a leading axis of calls, if there were several."""

    name: str
    dtype: str
    inputs: int  # a checksum
    outputs: list[np.ndarray]
    op: str | None = None  # the first that was outside its bound
    fault: Fault | None = None
    error: str | None = None


def grid(only: Sequence[str] = (), chosen: Sequence[DType] = DTYPES) -> list[tuple[Sample, DType]]:
    samples = [sample for sample in (*SAMPLES, *CHAINS) if not only or sample.name in only]
    return [(sample, dtype) for sample in samples for dtype in chosen if sample.takes(dtype)]


def run_grid(cells: Sequence[tuple[Sample, DType]], side: Side, policy: Policy) -> Iterator[Cell]:
    settings = local.state.settings

    def run(batch: Sequence[_Job]) -> list[_Outcome]:
        local.state.settings = settings
        return _run_batch(batch, side)

    # XLA compiles without the GIL.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES) if side.compiles else 1) as pool:
        try:
            for outcomes in pool.map(run, _batches(cells, policy)):
                yield from (job.cell(side.label, results, error) for job, results, error in outcomes)
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(cells: Sequence[tuple[Sample, DType]], policy: Policy) -> Iterator[list[_Job]]:
    batch: list[_Job] = []
    for n, (sample, dtype) in enumerate(cells, 1):
        batch.append(_Job(sample, dtype, policy))
        if n == len(cells) or sum(job.size for job in batch) >= _BATCH_NODES:
            yield batch
            batch = []


def _takes_edges(graph: Graph) -> bool:
    def takes(node: Node) -> bool:
        instruction = node.instruction
        if instruction.op is control.while_op and instruction.params["max_steps"] is None:
            return False  # it might not end
        return instruction.op.elementwise or instruction.op.name in _SUMS or not may_round(node)

    return all(map(takes, graph.walk()))


class _Job:
    """`graph` gives the sample's outputs, and then what each op that may round gave."""

    def __init__(self, sample: Sample, dtype: DType, policy: Policy) -> None:
        self.name, self.dtype, self.elementwise = sample.name, dtype.name, sample.elementwise
        self.rounds = rounds_of(sample, dtype, with_edges=True)
        with config.override(promotion="standard", x64=True, default_dtype_bits=32):
            subject = Subject("conformance", sample.function, self.rounds[0], policy)
        flat = subject.flat
        if not _takes_edges(flat):
            self.rounds = self.rounds[:1]
        self.captured = with_data(subject.arguments[: len(subject.arguments) - len(sample.shapes)])
        self.count = len(flat.outputs)
        observed = [var for node in flat.nodes if may_round(node) for var in node.outputs if var not in flat.outputs]
        self.graph = Graph(flat.inputs, flat.nodes, [*flat.outputs, *observed])
        self.size = 1 + sum(1 for _ in flat.walk())

    def arguments(self, n: int) -> list[np.ndarray]:
        return self.captured + self.rounds[min(n, len(self.rounds) - 1)]

    def cell(self, label: str, results: Sequence[Arrays], error: str | None = None) -> Cell:
        results = results[: len(self.rounds)]
        columns = list(zip(*results))[: self.count]
        checksum = zlib.crc32(b"".join(x.tobytes() for arguments in self.rounds for x in arguments))
        outputs = [np.stack(column) if len(column) > 1 else column[0] for column in columns]
        cell = Cell(self.name, self.dtype, checksum, outputs, error=error)
        for n, seen in enumerate(results):
            checker = _Checker(label, dict(zip(self.graph.outputs, seen)))
            expected = checker.run(self.graph, self.arguments(n))
            for var, actual, wanted in zip(self.graph.outputs, seen, expected):
                if isinstance(var, Literal) or var in self.graph.inputs:
                    checker.compare("result", [actual], [wanted], rounds=False)
            if checker.found:
                cell.op, cell.fault = checker.found
                if self.elementwise and len(self.graph.nodes) > 1:
                    cell.op, cell.fault = self.name, self._with_own_inputs(cell.fault)
                break
        return cell

    def _with_own_inputs(self, fault: Fault) -> Fault:
        """The op where a chain's error shows need not be the one that made it, so its operands would mislead."""
        examples = [
            dataclasses.replace(e, inputs=tuple(shown(x[e.index]) for x in self.rounds[0])) if len(e.index) == 1 else e
            for e in fault.examples
        ]
        return dataclasses.replace(fault, examples=tuple(examples))


class _Checker(Walker):
    """Runs the reference. Where the device's result is known it is judged, and later ops go on from it."""

    def __init__(self, label: str, known: dict[Var, np.ndarray]) -> None:
        self.label, self.known = label, known
        self.found: tuple[str, Fault] | None = None

    def step(self, node: Node, operands: list[Any], path: Path) -> Arrays:
        whole = all(var in self.known for var in node.outputs) and not node.instruction.subgraphs
        expected = () if whole else Side().step(node, operands)
        results = [self.known[var] if var in self.known else expected[n] for n, var in enumerate(node.outputs)]
        if node.instruction.subgraphs:
            self.compare(node.instruction.op.name, results, expected, may_round(node))
        elif not self.known.keys().isdisjoint(node.outputs):
            self._note(node.instruction.op.name, lambda: judge(node, operands, {self.label: results}))
        return results

    def compare(self, op: str, results: Arrays, expected: Arrays, rounds: bool) -> None:
        self._note(op, lambda: judge_whole({"device": results, "reference": expected}, rounds))

    def _note(self, op: str, verdict: Callable[[], Fault | None]) -> None:
        if self.found is None and (fault := verdict()) is not None:
            self.found = op, fault


class _Outcome(NamedTuple):
    job: _Job
    results: Sequence[Arrays]
    error: str | None = None


def _run_batch(jobs: Sequence[_Job], side: Side) -> list[_Outcome]:
    graphs = [job.graph for job in jobs]
    whole = Graph(*([item for g in graphs for item in getattr(g, part)] for part in ("inputs", "nodes", "outputs")))
    try:
        rounds = [
            side.run(whole, [x for job in jobs for x in job.arguments(n)])
            for n in range(max(len(job.rounds) for job in jobs))
        ]
    except XtensorError as error:  # one op that a device cannot compile must not hide the rest
        if len(jobs) == 1:
            return [_Outcome(jobs[0], [], str(error.args[0]))]
        return [outcome for job in jobs for outcome in _run_batch([job], side)]
    bounds = itertools.pairwise(itertools.accumulate((len(graph.outputs) for graph in graphs), initial=0))
    return [_Outcome(job, [results[start:end] for results in rounds]) for job, (start, end) in zip(jobs, bounds)]
