"""Runs the grid of samples by dtypes on one side, and holds each op in it to the reference.

Compiling takes nearly all the time, so many cells go into one program. They share no value, so none fuses with
another.
"""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from lowering import dtypes
from lowering.dtypes import DType
from lowering.fast_math import REPRODUCIBLE_POLICY, Policy
from lowering.ir.graph import Graph
from lowering.pipeline import lower
from lowering.target import LoweringTarget, Unsupported
from xtensor._conformance.cell import Cell, Job
from xtensor._conformance.chains import CHAINS
from xtensor._conformance.thresholds import AT_THRESHOLDS
from xtensor._core.state import local
from xtensor._reference.samples import SAMPLES
from xtensor._reference.samples.sample import Sample
from xtensor._sides.side import DeviceSide, Side
from xtensor.errors import XtensorError

DTYPES = (dtypes.bool_, dtypes.uint8, dtypes.int32, *dtypes.FLOATS, *dtypes.COMPLEXES)
_BATCH_NODES = 120  # compile time grows faster than the program
_MAX_COMPILES = 8  # at once, to bound the memory that they take


def grid(
    only: Sequence[str] = (), chosen: Sequence[DType] = DTYPES, largest: float = math.inf
) -> list[tuple[Sample, DType]]:
    """Lists the cells of the samples named in `only`, or of all, whose operands have at most `largest` elements."""
    samples = [sample for sample in (*SAMPLES, *CHAINS, *AT_THRESHOLDS) if not only or sample.name in only]
    samples = [sample for sample in samples if max(map(math.prod, sample.shapes)) <= largest]
    return [(sample, dtype) for sample in samples for dtype in chosen if sample.takes(dtype)]


def without_reproducible_form(cells: Sequence[tuple[Sample, DType]]) -> list[str]:
    """Returns the names of the samples that the lowering refuses in reproducible mode."""
    refused = []
    one_cell_each = {sample.name: (sample, dtype) for sample, dtype in cells}
    for sample, dtype in one_cell_each.values():
        try:
            job = Job(sample, dtype, REPRODUCIBLE_POLICY, repeats=False)
            lower(job.graph, LoweringTarget("cpu"), checking=False)
        except Unsupported:
            refused.append(sample.name)
    return refused


def run_grid(cells: Sequence[tuple[Sample, DType]], side: Side, policy: Policy) -> Iterator[Cell]:
    settings = local.state.settings

    def run(batch: Sequence[Job]) -> list[Cell]:
        local.state.settings = settings  # each thread has its own
        return _run_batch(batch, side)

    # XLA compiles without the GIL, and NumPy does most of its work without it.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES)) as pool:
        try:
            for done in pool.map(run, _batches(cells, policy, repeats=isinstance(side, DeviceSide))):
                yield from done
        finally:
            pool.shutdown(cancel_futures=True)


def _batch_key(cell: tuple[Sample, DType]) -> tuple[int, bool] | None:
    """A batch runs as often as its job with the most rounds. Cells with equal keys have about as many rounds."""
    sample, _ = cell
    return None if sample.elementwise else (len(sample.shapes), sample.sorts)


def _batches(cells: Sequence[tuple[Sample, DType]], policy: Policy, repeats: bool) -> Iterator[list[Job]]:
    for _, alike in itertools.groupby(cells, _batch_key):
        batch: list[Job] = []
        for sample, dtype in alike:
            batch.append(Job(sample, dtype, policy, repeats))
            if sum(job.size for job in batch) >= _BATCH_NODES:
                yield batch
                batch = []
        yield batch


def _side_by_side(graphs: Sequence[Graph]) -> Graph:
    inputs = [var for graph in graphs for var in graph.inputs]
    nodes = [node for graph in graphs for node in graph.nodes]
    outputs = [var for graph in graphs for var in graph.outputs]
    return Graph(inputs, nodes, outputs)


def _run_batch(jobs: Sequence[Job], side: Side) -> list[Cell]:
    program = _side_by_side([job.program for job in jobs])
    operands: dict[Job, list[np.ndarray]] = {}  # a job that has no more rounds keeps its last operands
    try:
        for one_round in itertools.zip_longest(*[job.rounds() for job in jobs]):
            for job, arguments in zip(jobs, one_round):
                if arguments:
                    operands[job] = job.operands(arguments)
            results = iter(side.run(program, [x for job in jobs for x in operands[job]]))
            for job, arguments in zip(jobs, one_round):
                own_results = list(itertools.islice(results, len(job.program.outputs)))
                if arguments:
                    job.take(side.label, arguments, own_results, judged=side.compiles)
    except XtensorError as error:  # one op that a device cannot compile must not hide the rest
        for job in jobs:
            job.start()
        if len(jobs) == 1:
            return [jobs[0].cell(str(error.args[0]))]
        return [cell for job in jobs for cell in _run_batch([job], side)]
    return [job.cell() for job in jobs]
