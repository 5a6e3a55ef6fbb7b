"""What `xtensor diff` finds: an outcome for each cell of a conformance grid, or for each recorded function."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from xtensor._compare import recorded as functions
from xtensor._compare.archive import SUFFIX, read_record
from xtensor._compare.conformance import recorded as grids
from xtensor._compare.conformance.recorded import Conformance
from xtensor._compare.conformance.suite import Cell
from xtensor._compare.judge import bits_differ, fault_at
from xtensor._compare.report import example_lines
from xtensor._compare.run import Run
from xtensor._compare.sides import Provenance
from xtensor._compare.verdict import Bounds, decide
from xtensor.errors import RecordError

_READERS: dict[str, Any] = {functions.KIND: functions.read_run, grids.KIND: grids.read_conformance}


class Status(enum.Enum):
    IDENTICAL = "identical"
    WITHIN_BOUNDS = "within bounds"
    DIFFERS = "different"


class Outcome(NamedTuple):
    row: str
    column: str
    status: Status
    kind: str = ""
    elements: str = ""
    summary: str = ""
    detail: str = ""


@dataclasses.dataclass
class Diff:
    sides: tuple[Provenance, Provenance]
    outcomes: list[Outcome]
    left_out: int = 0
    is_grid: bool = False

    @property
    def differences(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.status is Status.DIFFERS]

    @property
    def tally(self) -> str:
        counts = [f"{sum(o.status is status for o in self.outcomes)} {status.value}" for status in Status]
        return ", ".join(counts + [f"{self.left_out} not on both sides"] * bool(self.left_out))


def diff_paths(a: Path, b: Path, common: bool, exact: bool) -> Diff:
    if a.is_dir() and b.is_dir():
        return _diff_folders(a, b, common, exact)
    first, second = read_record(a, _READERS), read_record(b, _READERS)
    if isinstance(first, Conformance) and isinstance(second, Conformance):
        return _diff_grids(first, second, common, exact)
    if isinstance(first, Run) and isinstance(second, Run):
        outcome = _function_outcome(first.name, first, second, exact)
        return Diff((first.origin, second.origin), [outcome])
    raise RecordError(f"Of {a} and {b}, one is a conformance record and one is of a function. Give two of one kind.")


def _on_both(first: Mapping[Any, Any], second: Mapping[Any, Any], matching: list[Any], common: bool) -> int:
    """How many pieces of work are not in `matching`. Those are an error, unless only the `common` ones are wanted."""
    shared = set(matching)
    others = [key for key in {**first, **second} if key not in shared]
    if not matching:
        raise RecordError("The two sides have no work in common. Give two records, or folders, of the same work.")
    if others and not common:
        names = ", ".join(key if isinstance(key, str) else " in ".join(key) for key in others[:5])
        raise RecordError(
            f"The two sides did not do the same work: {len(others)} entries are on one side only, or had other inputs "
            f"({names}{', ...' * (len(others) > 5)}). Record both in the same way, or pass --common."
        )
    return len(others)


def _function_outcome(name: str, first: Run, second: Run, exact: bool) -> Outcome:
    report = decide(first, second, Bounds(exact=exact))
    found = report.first
    if found is None:
        return Outcome(name, "result", Status.WITHIN_BOUNDS if report.outputs else Status.IDENTICAL, detail=str(report))
    elements = "" if found.count is None else f"{found.count} of {found.size}"
    summary = f"{found.op} at {found.filename}:{found.lineno}"
    return Outcome(name, "result", Status.DIFFERS, found.kind, elements, summary, str(report))


def _diff_folders(a: Path, b: Path, common: bool, exact: bool) -> Diff:
    def by_test(folder: Path) -> dict[str, list[Path]]:
        found: dict[str, list[Path]] = {}
        for path in sorted(folder.glob(f"*{SUFFIX}")):
            found.setdefault(path.stem.partition("@")[0], []).append(path)  # the device follows the @
        return found

    first, second = by_test(a), by_test(b)
    names = [name for name in first if name in second]
    left_out = _on_both(first, second, names, common)
    outcomes = []
    for name in names:
        for pair in ((x, y) for x in first[name] for y in second[name]):
            ours, theirs = (read_record(path, {functions.KIND: functions.read_run}) for path in pair)
            row = name if len(first[name]) == len(second[name]) == 1 else f"{pair[0].stem} and {pair[1].stem}"
            try:
                outcomes.append(_function_outcome(row, ours, theirs, exact))
            except RecordError as error:
                raise RecordError(f"{pair[0]} and {pair[1]}: {error.args[0]}") from None
    return Diff((ours.origin, theirs.origin), outcomes, left_out)


def _diff_grids(a: Conformance, b: Conformance, common: bool, exact: bool) -> Diff:
    first, second = ({(cell.name, cell.dtype): cell for cell in run.cells} for run in (a, b))

    def same_work(x: Cell, y: Cell) -> bool:
        types = [[(array.shape, array.dtype) for array in cell.outputs] for cell in (x, y)]
        return x.inputs == y.inputs and bool(x.error or y.error or types[0] == types[1])

    keys = [key for key in first if key in second and same_work(first[key], second[key])]
    left_out = _on_both(first, second, keys, common)
    outcomes = [_cell_outcome(first[key], second[key], exact) for key in keys]
    return Diff((a.origin, b.origin), outcomes, left_out, is_grid=True)


def _cell_outcome(a: Cell, b: Cell, exact: bool) -> Outcome:
    for side, cell in zip("AB", (a, b)):
        if cell.error:
            summary = f"{side} could not run it"
            return Outcome(a.name, a.dtype, Status.DIFFERS, "error", "", summary, f"{summary}: {cell.error}")
    masks = [bits_differ(x, y) for x, y in zip(a.outputs, b.outputs)]
    unequal = [fault_at(mask, (), {"A": x, "B": y}) for mask, x, y in zip(masks, a.outputs, b.outputs) if mask.any()]
    if not unequal:
        return Outcome(a.name, a.dtype, Status.IDENTICAL)
    elements = f"{sum(fault.count for fault in unequal)} of {sum(mask.size for mask in masks)}"
    lines = [f"{elements} elements have other bits.", *example_lines(unequal[0].examples)]
    kind, summary = (unequal[0].kind, lines[1].strip()) if exact else ("", "")
    for side, cell in (("B", b), ("A", a)):
        if cell.fault:
            kind, examples = cell.fault.kind, example_lines(cell.fault.examples)
            summary = f"{cell.op}: " * (cell.op != cell.name) + examples[0].strip()
            lines[:0] = [f"On {side}, {cell.fault.count} results of {cell.op} are outside its bound.", *examples]
    status = Status.DIFFERS if kind else Status.WITHIN_BOUNDS
    return Outcome(a.name, a.dtype, status, kind, elements, summary, "\n".join(lines))
