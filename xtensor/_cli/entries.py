"""What `xtensor diff` finds: an entry for each cell of a conformance grid, or for each recorded function."""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from xtensor._base.files import user_path
from xtensor._conformance import recorded as grids
from xtensor._conformance.cell import Cell
from xtensor._conformance.recorded import Conformance
from xtensor._records.archive import SUFFIX, JsonObject, StoredArrays, read_record
from xtensor._sides.provenance import Provenance
from xtensor._verdict import recorded as functions
from xtensor._verdict.demands import ALL_KINDS, Demands
from xtensor._verdict.elements import bits_differ
from xtensor._verdict.faults import fault_at
from xtensor._verdict.report import example_lines, example_text
from xtensor._verdict.run import Run
from xtensor._verdict.verdict import decide
from xtensor.errors import RecordError

_READERS: dict[str, Callable[[JsonObject, StoredArrays], Run | Conformance]] = {
    functions.KIND: functions.read_run,
    grids.KIND: grids.read_conformance,
}
_UNMATCHED = ("missing", "incomparable")
_ORDER = (*ALL_KINDS, "unchecked", "error", *_UNMATCHED)  # in which differences are listed
_NO_SIDE = Provenance("no record", "none could be read", {})


class Status(enum.Enum):
    IDENTICAL = "identical"
    WITHIN_BOUNDS = "within bounds"
    DIFFERS = "different"


class DiffEntry(NamedTuple):
    """The verdict on one piece of work: an op and a dtype, or a function and its result."""

    row: str
    column: str
    status: Status
    kind: str = ""
    elements: str = ""
    summary: str = ""
    detail: str = ""
    also: tuple[str, ...] = ()  # the further kinds of difference that count

    @property
    def kinds(self) -> tuple[str, ...]:
        return (self.kind, *self.also) if self.kind else ()


@dataclasses.dataclass
class Diff:
    sides: tuple[Provenance, Provenance]
    entries: list[DiffEntry]
    left_out: int = 0
    is_grid: bool = False

    @property
    def differences(self) -> list[DiffEntry]:
        found = [entry for entry in self.entries if entry.status is Status.DIFFERS]
        return sorted(found, key=lambda entry: _ORDER.index(entry.kind))

    @property
    def by_kind(self) -> dict[str, int]:
        counts = {kind: sum(kind in entry.kinds for entry in self.entries) for kind in _ORDER}
        return {kind: count for kind, count in counts.items() if count}

    @property
    def tally(self) -> str:
        counts = []
        for status in Status:
            count = sum(entry.status is status for entry in self.entries)
            counts.append(f"{count} {status.value}")
        if self.left_out:
            counts.append(f"{self.left_out} not on both sides")
        return ", ".join(counts)


def diff_paths(a: Path, b: Path, common: bool, demands: Demands) -> Diff:
    """Compares two records, or two folders of records. With `common`, work that only one side did is left out."""
    for path in (a, b):
        if not user_path(path).exists():
            raise RecordError(f"Cannot read {path}: No such file or directory.")
    diff = _diff_folders(a, b, demands) if a.is_dir() and b.is_dir() else _diff_files(a, b, demands)
    if common:
        kept = [entry for entry in diff.entries if entry.kind not in _UNMATCHED]
        diff.left_out = len(diff.entries) - len(kept)
        diff.entries = kept
    if not diff.entries:
        raise RecordError("The two sides have no work in common. Give two records, or folders, of the same work.")
    return diff


def _diff_files(a: Path, b: Path, demands: Demands) -> Diff:
    first = read_record(a, _READERS)
    second = read_record(b, _READERS)
    if isinstance(first, Conformance) and isinstance(second, Conformance):
        return _diff_grids(first, second, demands)
    if isinstance(first, Run) and isinstance(second, Run):
        entry = _function_entry(first.name, first, second, demands)
        return Diff((first.origin, second.origin), [entry])
    raise RecordError(f"Of {a} and {b}, one is a conformance record and one is of a function. Give two of one kind.")


def _failure(row: str, column: str, kind: str, summary: str, more: str = "") -> DiffEntry:
    return DiffEntry(row, column, Status.DIFFERS, kind, summary=summary, detail=f"{row}: {summary}. {more}".strip())


def _missing(row: str, column: str, on_first: bool) -> DiffEntry:
    return _failure(row, column, "missing", f"only {'A' if on_first else 'B'} has it", "Record it, or pass --common.")


def _function_entry(name: str, first: Run, second: Run, demands: Demands) -> DiffEntry:
    try:
        report = decide(first, second, demands)
    except RecordError as error:
        return _failure(name, "result", "incomparable", "the records are not of the same work", error.args[0])
    found = report.first
    if found is None:
        status = Status.WITHIN_BOUNDS if report.outputs else Status.IDENTICAL
        return DiffEntry(name, "result", status, detail=str(report))
    elements = "" if found.count is None else f"{found.count} of {found.size}"
    summary = f"{found.op} at {found.filename}:{found.lineno}"
    also = tuple(each.kind for each in report.differences if each is not found and demands.counts(each.kind))
    return DiffEntry(name, "result", Status.DIFFERS, found.kind, elements, summary, str(report), also)


def _joined(earlier: Provenance, latest: Provenance) -> Provenance:
    """Describes the side of a folder after one more of its records. It keeps the caveats of all the records."""
    named = earlier if earlier.simulated and not latest.simulated else latest
    return dataclasses.replace(named, modelled=tuple(sorted({*earlier.modelled, *latest.modelled})))


def _records_by_test(folder: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    for path in sorted(folder.glob(f"*{SUFFIX}")):
        test, _, _device = path.stem.partition("@")
        found.setdefault(test, []).append(path)
    return found


def _diff_folders(a: Path, b: Path, demands: Demands) -> Diff:
    """Compares each record in `a` with every record of the same test in `b`."""
    first = _records_by_test(a)
    second = _records_by_test(b)
    readers = {functions.KIND: functions.read_run}
    first_side = second_side = _NO_SIDE
    entries = []
    for name in sorted({*first, *second}):
        if name not in first or name not in second:
            entries.append(_missing(name, "result", on_first=name in first))
            continue
        is_one_pair = len(first[name]) == len(second[name]) == 1
        for first_path, second_path in itertools.product(first[name], second[name]):
            row = name if is_one_pair else f"{first_path.stem} and {second_path.stem}"
            try:
                first_run = read_record(first_path, readers)
                second_run = read_record(second_path, readers)
            except RecordError as error:
                entries.append(_failure(row, "result", "error", "a record cannot be read", error.args[0]))
                continue
            entries.append(_function_entry(row, first_run, second_run, demands))
            first_side = _joined(first_side, first_run.origin)
            second_side = _joined(second_side, second_run.origin)
    return Diff((first_side, second_side), entries)


def _diff_grids(a: Conformance, b: Conformance, demands: Demands) -> Diff:
    first = {(cell.name, cell.dtype): cell for cell in a.cells}
    second = {(cell.name, cell.dtype): cell for cell in b.cells}
    entries = []
    for key in first | second:
        if key in first and key in second:
            entries.append(_cell_entry(first[key], second[key], demands))
        else:
            entries.append(_missing(*key, on_first=key in first))
    return Diff((a.origin, b.origin), entries, is_grid=True)


def _are_comparable(a: Cell, b: Cell) -> bool:
    if a.inputs != b.inputs:
        return False
    if a.error or b.error:
        return True
    first_types = [(x.shape, x.dtype) for x in a.outputs]
    second_types = [(x.shape, x.dtype) for x in b.outputs]
    return first_types == second_types


def _cell_entry(a: Cell, b: Cell, demands: Demands) -> DiffEntry:
    if not _are_comparable(a, b):
        return _failure(a.name, a.dtype, "incomparable", "the inputs differ", "Record both with one xtensor version.")
    by_side = {"A": a, "B": b}
    for side, cell in by_side.items():
        if cell.error:
            return _failure(a.name, a.dtype, "error", f"{side} could not run it", cell.error)

    unequal = []
    for x, y in zip(a.outputs, b.outputs):
        wrong = bits_differ(x, y)
        if wrong.any():
            unequal.append(fault_at(wrong, {"A": x, "B": y}))
    if not unequal:
        return DiffEntry(a.name, a.dtype, Status.IDENTICAL)
    elements = f"{sum(fault.count for fault in unequal)} of {sum(x.size for x in a.outputs)}"

    lines: list[str] = []
    summaries: dict[str, str] = {}  # by the kinds that count
    for side, cell in by_side.items():
        for op, fault in cell.faults:
            lines.append(f"On {side}, {fault.count} results of {op} are outside its bound ({fault.kind}).")
            lines += example_lines(fault.examples)
            if demands.counts(fault.kind):
                example = example_text(fault.examples[0])
                summaries.setdefault(fault.kind, example if op == cell.name else f"{op}: {example}")
    lines += [f"{elements} stored elements have other bits.", *example_lines(unequal[0].examples)]
    detail = "\n".join(lines)
    if demands.exact and not summaries:
        summaries[unequal[0].kind] = example_text(unequal[0].examples[0])
    if not summaries:
        return DiffEntry(a.name, a.dtype, Status.WITHIN_BOUNDS, elements=elements, detail=detail)
    kind, *also = sorted(summaries, key=_ORDER.index)
    return DiffEntry(a.name, a.dtype, Status.DIFFERS, kind, elements, summaries[kind], detail, tuple(also))
