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
from xtensor._conformance.thresholds import LENGTHS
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
    samples = [sample for sample in (*SAMPLES, *CHAINS, *LENGTHS) if not only or sample.name in only]
    samples = [sample for sample in samples if max(map(math.prod, sample.shapes)) <= largest]
    return [(sample, dtype) for sample in samples for dtype in chosen if sample.takes(dtype)]


def without_reproducible_form(cells: Sequence[tuple[Sample, DType]]) -> list[str]:
    """The names of the samples that the lowering refuses in that mode."""
    refused = []
    for sample, dtype in {sample.name: (sample, dtype) for sample, dtype in cells}.values():
        try:
            lower(Job(sample, dtype, REPRODUCIBLE_POLICY, repeats=False).graph, LoweringTarget("cpu"), checking=False)
        except Unsupported:
            refused.append(sample.name)
    return refused


def run_grid(cells: Sequence[tuple[Sample, DType]], side: Side, policy: Policy) -> Iterator[Cell]:
    settings = local.state.settings

    def run(batch: Sequence[Job]) -> list[Cell]:
        local.state.settings = settings
        return _run_batch(batch, side)

    # XLA compiles without the GIL, and NumPy does most of its work without it.
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_COMPILES)) as pool:
        try:
            for done in pool.map(run, _batches(cells, policy, repeats=isinstance(side, DeviceSide))):
                yield from done
        finally:
            pool.shutdown(cancel_futures=True)


def _batches(cells: Sequence[tuple[Sample, DType]], policy: Policy, repeats: bool) -> Iterator[list[Job]]:
    """A batch runs as often as its job with the most rounds, so it holds jobs of one sort."""
    for _, alike in itertools.groupby(cells, lambda cell: cell[0].elementwise or (len(cell[0].shapes), cell[0].sorts)):
        batch: list[Job] = []
        for sample, dtype in alike:
            batch.append(Job(sample, dtype, policy, repeats))
            if sum(job.size for job in batch) >= _BATCH_NODES:
                yield batch
                batch = []
        yield batch


def _run_batch(jobs: Sequence[Job], side: Side) -> list[Cell]:
    graphs = [job.program for job in jobs]
    whole = Graph(*([item for g in graphs for item in getattr(g, part)] for part in ("inputs", "nodes", "outputs")))
    bounds = list(itertools.pairwise(itertools.accumulate((len(graph.outputs) for graph in graphs), initial=0)))
    operands: dict[Job, list[np.ndarray]] = {}
    try:
        for arguments in itertools.zip_longest(*[job.rounds() for job in jobs]):
            operands.update((job, job.operands(given)) for job, given in zip(jobs, arguments) if given)
            results = side.run(whole, [x for job in jobs for x in operands[job]])
            for job, given, (start, end) in zip(jobs, arguments, bounds):
                if given:
                    job.take(side.label, given, results[start:end], judged=side.compiles)
    except XtensorError as error:  # one op that a device cannot compile must not hide the rest
        for job in jobs:
            job.start()
        if len(jobs) == 1:
            return [jobs[0].cell(str(error.args[0]))]
        return [cell for job in jobs for cell in _run_batch([job], side)]
    return [job.cell() for job in jobs]
