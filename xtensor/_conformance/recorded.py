"""A conformance run, written to a record and read back."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from xtensor._conformance.cell import Cell
from xtensor._records.archive import StoredArrays, write_record
from xtensor._sides.side import Provenance
from xtensor._verdict.judge import Fault

KIND = "conformance"
_NO_FAULT: dict[str, Any] = {"op": None, "fault": None}


class Conformance(NamedTuple):
    origin: Provenance
    cells: Sequence[Cell]


def write_conformance(path: Any, run: Conformance) -> None:
    def fields(cell: Cell) -> dict[str, Any]:
        first, *others = [{"op": op, "fault": dataclasses.asdict(x)} for op, x in cell.faults] or [_NO_FAULT]
        return vars(cell) | {"outputs": len(cell.outputs), **first, "faults": others}

    cells = list(map(fields, run.cells))
    arrays = [x for cell in run.cells for x in cell.outputs]
    write_record(path, KIND, {"origin": vars(run.origin), "cells": cells}, arrays)


def read_conformance(fields: Any, stored: StoredArrays) -> Conformance:
    if sum(cell["outputs"] for cell in fields["cells"]) != len(stored.types):
        raise ValueError("the cells and the arrays do not match")
    remaining = iter(stored.unpack())
    cells = [
        Cell(
            str(cell["name"]),
            str(cell["dtype"]),
            int(cell["inputs"]),
            list(itertools.islice(remaining, cell["outputs"])),
            [(str(x["op"]), Fault.from_json(x["fault"])) for x in (cell, *cell.get("faults", ())) if x["fault"]],
            cell["error"],
        )
        for cell in fields["cells"]
    ]
    return Conformance(Provenance.from_json(fields["origin"]), cells)
