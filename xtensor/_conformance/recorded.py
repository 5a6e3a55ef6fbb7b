"""A conformance run, written to a record and read back."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from xtensor._conformance.cell import Cell
from xtensor._records.archive import JsonObject, RecordPath, StoredArrays, write_record
from xtensor._sides.provenance import Provenance
from xtensor._verdict.faults import Fault

KIND = "conformance"


class Conformance(NamedTuple):
    origin: Provenance
    cells: Sequence[Cell]


def _cell_fields(cell: Cell) -> JsonObject:
    """In the format, a cell's own fields "op" and "fault" hold its first fault, and "faults" holds any others."""
    faults = [{"op": op, "fault": dataclasses.asdict(fault)} for op, fault in cell.faults]
    first = faults[0] if faults else {"op": None, "fault": None}
    return {**vars(cell), "outputs": len(cell.outputs), **first, "faults": faults[1:]}


def write_conformance(path: RecordPath, run: Conformance) -> None:
    cells = [_cell_fields(cell) for cell in run.cells]
    arrays = [x for cell in run.cells for x in cell.outputs]
    write_record(path, KIND, {"origin": vars(run.origin), "cells": cells}, arrays)


def _read_cell(fields: JsonObject, arrays: Iterator[np.ndarray]) -> Cell:
    """Takes the cell's outputs from the front of `arrays`."""
    faults = [each for each in (fields, *fields.get("faults", ())) if each["fault"]]
    return Cell(
        name=str(fields["name"]),
        dtype=str(fields["dtype"]),
        inputs=int(fields["inputs"]),
        outputs=list(itertools.islice(arrays, fields["outputs"])),
        faults=[(str(each["op"]), Fault.from_json(each["fault"])) for each in faults],
        error=fields["error"],
    )


def read_conformance(fields: JsonObject, stored: StoredArrays) -> Conformance:
    if sum(cell["outputs"] for cell in fields["cells"]) != len(stored.types):
        raise ValueError("the cells and the arrays do not match")
    arrays = iter(stored.unpack())
    cells = [_read_cell(cell, arrays) for cell in fields["cells"]]
    return Conformance(Provenance.from_json(fields["origin"]), cells)
